defaults:
  - default

ranking:
  _target_: deepsup.SampleRanking
