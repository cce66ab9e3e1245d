defaults:
  - detection
