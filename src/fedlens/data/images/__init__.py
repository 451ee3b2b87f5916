"""From a file to the pixels that a model takes: decoding, masks, the store and augmentation."""
