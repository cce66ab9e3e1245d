defaults:
  - edges
