_target_: deepsup.DeepSupervisionLoss
loss_or_terms:
  _target_: deepsup.losses.DiceCE
  ignore_index: ${data.ignore_index}
  batch_dice: true  # a patch often lacks a class, and its own Dice for that class says nothing
weights: halving
main: "0"
side_share: null
side_weight: 1.0
