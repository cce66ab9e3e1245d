# Four stages, trained from scratch. It needs no extra.
_target_: deepsup.recipes.edges.HED
backbone: small
pretrained: false
stages: null
top_down: 0
