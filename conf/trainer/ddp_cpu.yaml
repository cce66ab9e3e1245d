# Two processes on the CPU, to try a distributed run without GPUs.
defaults:
  - default

accelerator: cpu
devices: 2
strategy: ddp
