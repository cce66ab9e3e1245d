"""From nested outputs to one scalar: gather, rescale, weigh, combine. Needs torch alone."""
