_target_: deepsup.WithSideHeads
model:
  _target_: timm.create_model
  model_name: resnet18
  pretrained: false
  num_classes: ${from_data:num_classes}
taps: [layer2, layer3]  # deepsup-check list_taps=true lists what else there is
out_channels: ${from_data:num_classes}
example_input: [1, 3, "${data.size}", "${data.size}"]
head: conv  # null is a mean and a linear layer
detach: true  # the network trains as it would without the heads
eval_heads: true
