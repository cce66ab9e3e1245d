_target_: deepsup.recipes.segmentation.SegmentationModule
spatial_dims: ${from_data:spatial_dims}
ignore_index: ${data.ignore_index}
window: null  # outside training, the size of a sliding window; null takes each case whole
metric_heads: "*"
eval_heads: null  # true gets the side heads of a network that returns them in training only
