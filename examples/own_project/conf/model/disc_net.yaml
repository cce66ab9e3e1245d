_target_: discs.DiscNet
width: 8
