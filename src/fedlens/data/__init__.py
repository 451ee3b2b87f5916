"""From folders of images to a cohort: layouts, groups, splits and clients."""
