_target_: deepsup.DeepSupervisionLoss
loss_or_terms:
  _target_: deepsup.recipes.detection.GridLoss
  num_classes: ${from_data:num_classes}
  box_weight: 5.0
per_sample: true
weights:
  aux: 0.4
main: main
side_share: null
side_weight: 1.0
