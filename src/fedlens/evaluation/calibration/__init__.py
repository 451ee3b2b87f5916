"""Fitting a BatchNorm warm-up, a temperature and a threshold, and showing what they change."""
