# FSDP2 over all ranks.
defaults:
  - default

accelerator: auto
devices: auto
strategy:
  _target_: pytorch_lightning.strategies.ModelParallelStrategy
  data_parallel_size: auto  # all ranks
  tensor_parallel_size: 1
  save_distributed_checkpoint: false  # one file, which the other commands can open
