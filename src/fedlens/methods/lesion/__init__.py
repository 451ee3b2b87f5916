"""The lesion head, which finds the lesion among an image's patches."""
