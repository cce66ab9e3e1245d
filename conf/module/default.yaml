_target_: deepsup.DeepSupervisionModule
metrics: null  # torchmetrics by name
metric_heads: null
metrics_at: null  # a coarse head is enlarged to the labels; head shrinks the labels, which flatters it
eval_heads: null  # true gets the side heads of a network that returns them in training only
