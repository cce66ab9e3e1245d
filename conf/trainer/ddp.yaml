defaults:
  - default

accelerator: gpu
devices: auto
strategy: ddp
