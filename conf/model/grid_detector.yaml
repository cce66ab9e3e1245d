_target_: deepsup.recipes.detection.GridDetector
num_classes: ${from_data:num_classes}
num_boxes: 2  # proposals in each cell
widths: [16, 32, 64, 96]  # channels by stage; each stage halves the size
