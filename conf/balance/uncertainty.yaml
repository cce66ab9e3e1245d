# @package criterion.combine
# Uncertainty weighting (Kendall, Gal and Cipolla 2018).
_target_: torchjd.scalarization.UW
shape: null  # the number of heads; null counts them
