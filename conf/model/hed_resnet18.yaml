_target_: deepsup.recipes.edges.HED
backbone: resnet18.a1_in1k  # or any other name from timm
pretrained: true
stages: 4  # strides 2 to 16; null takes all
top_down: 16  # channels that pass from each side output to the next finer; 0 gives the paper's side outputs
