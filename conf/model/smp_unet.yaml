_target_: deepsup.WithSideHeads
model:
  _target_: segmentation_models_pytorch.Unet
  encoder_name: tu-resnet18.a1_in1k  # "tu-" and any of timm's names
  encoder_weights: true  # false starts from scratch
  in_channels: ${from_data:in_channels}
  classes: ${from_data:num_classes}
taps: [decoder.blocks.3, decoder.blocks.2]  # at half and a quarter of the size
out_channels: ${.model.classes}
example_input: [1, "${from_data:in_channels}", 64, 64]
eval_heads: true
