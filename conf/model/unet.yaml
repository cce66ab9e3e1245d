_target_: deepsup.recipes.segmentation.UNet
spatial_dims: ${from_data:spatial_dims}
in_channels: ${from_data:in_channels}
num_classes: ${from_data:num_classes}
widths: [16, 32, 64, 128]  # channels by level; every level but the last has a head
depths: null  # convolutions by level; null is 2 each
