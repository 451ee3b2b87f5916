"""Fitting the limits of `models/limits.py` from sums, at simulated or real sites."""
