_target_: deepsup.recipes.detection.DetectionModule
class_names: ${from_data:class_names}
size: ${data.size}
min_score: 0.1  # for predictions and images, not for mAP
metric_heads: "aux*"
