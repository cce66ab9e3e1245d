_target_: deepsup.recipes.keypoints.KeypointModule
keypoint_names: ${from_data:keypoint_names}
size: ${data.size}
pck_threshold: 0.05  # as a share of the image's longer side, or of the crop's
metric_heads: "*/0"  # each stack's finest heatmaps
