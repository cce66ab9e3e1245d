_target_: deepsup.recipes.edges.EdgeModule
backbone_lr_scale: 1.0
benchmark: []  # of val and test, the stages that get the BSDS500 benchmark, beside val/relaxed_f
thresholds: 99
metrics: null  # torchmetrics by name, beside relaxed_f
metric_heads: null  # "side*" scores the side outputs too
