# No curves.
