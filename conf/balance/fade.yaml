# @package criterion.side_share
# The side heads share the main head's weight between them, and fade out by half of the run.
# To change that: criterion.side_share.until=0.25
_target_: deepsup.Anneal
start: 1.0
end: 0.0
until: 0.5
