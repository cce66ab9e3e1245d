_target_: deepsup.DeepSupervisionLoss
loss_or_terms:
  _target_: deepsup.losses.HeatmapMSE
target: heatmaps
mask: labelled
# A head is stack/scale, and weighs the product of the patterns that match it.
weights:
  "*/*": 0.5
  "-1/*": 2.0  # the last stack counts twice as much as the others
  "*/-2": 2.0  # pooling flattens the peaks of the coarse targets, and with them the loss
  "*/-1": 4.0
main: "-1/0"
side_share: null  # 1 makes the 19 side heads together weigh as much as the main head
side_weight: 1.0
