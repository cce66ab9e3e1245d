_target_: discs.DiscData
batch_size: 8
count: 64
