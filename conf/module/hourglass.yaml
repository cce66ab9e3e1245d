defaults:
  - keypoints
