# @package criterion.side_weight
# The side heads fade out over the run.
_target_: deepsup.Anneal
start: 1.0
end: 0.0
