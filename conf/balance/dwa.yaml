# @package criterion.combine
# Dynamic weight averaging (Liu, Johns and Davison 2019).
_target_: torchjd.scalarization.DWA
temperature: 2.0
