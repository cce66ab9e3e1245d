_target_: deepsup.DeepSupervisionModule
metrics: null  # torchmetrics by name
metric_heads: null
