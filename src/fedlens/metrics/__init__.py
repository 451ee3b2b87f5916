"""Metrics and their intervals, from rows of scores or from the sums that sites send."""
