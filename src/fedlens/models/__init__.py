"""Backbones, freezing, the activation cache and the saved model."""
