"""Saliency maps, and the scores that say whether they are sound."""
