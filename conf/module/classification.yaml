_target_: deepsup.recipes.classification.ClassificationModule
class_names: ${from_data:class_names}
size: ${data.size}
mean: ${data.mean}
std: ${data.std}
metric_heads: "*"
