# @package criterion
# The criterion's own weights, for a sweep such as balance=none,fade.
