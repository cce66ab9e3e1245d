_target_: deepsup.recipes.keypoints.StackedHourglass
num_keypoints: ${from_data:num_keypoints}
stacks: 4
widths: [24, 32, 48, 64]  # channels at 1/4 to 1/32 of the image; a stack has one more head than widths
