defaults:
  - segmentation
