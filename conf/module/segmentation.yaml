_target_: deepsup.recipes.segmentation.SegmentationModule
spatial_dims: ${from_data:spatial_dims}
ignore_index: ${data.ignore_index}
window: null  # outside training, the size of a sliding window; null takes each case whole
size_divisor: null  # outside training, pad each side to a multiple of this; null pads where the network fails
hd95: false  # also score the 95th percentile of the Hausdorff distance
transform: ${oc.select:data.transform,null}
metric_heads: "*"
eval_heads: null  # true gets the side heads of a network that returns them in training only
