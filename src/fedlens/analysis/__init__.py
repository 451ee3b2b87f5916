"""Metrics and their intervals, calibration, saliency maps and the membership attack."""
