_target_: deepsup.WithSideHeads
model:
  _target_: deepsup.recipes.classification.ResNet
  num_classes: ${from_data:num_classes}
  widths: [32, 64, 128]  # channels by stage
  blocks: 3  # in each
  skips: true  # false leaves the shortcuts out
taps: [layer1, layer2.1, layer3.0]  # deepsup-check list_taps=true lists what else there is
out_channels: ${from_data:num_classes}
example_input: [1, 3, "${data.size}", "${data.size}"]
head: conv  # null is a mean and a linear layer
detach: true  # the network trains as it would without the heads
eval_heads: true
