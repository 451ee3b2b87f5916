"""Columns of a stored manifest that hold JSON. A capital sets them apart from a sheet's."""

IMAGES = "Images"
"""Of a case with several: each one's path, digest, crop and frame."""
COVARIATES = "Covariates"
"""The cells of `data.covariates`."""
MASK_LABELS = "MaskLabels"
"""In a study of masks: a mask's digest and frames, and the label of each value that it has."""
