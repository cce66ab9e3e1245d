_target_: deepsup.recipes.edges.EdgeModule
backbone_lr_scale: 1.0
benchmark: []  # of val and test, the stages that get the BSDS500 benchmark; the others get the quick relaxed_f
thresholds: 99
metric_heads: null  # "side*" scores the side outputs too
