"""Near duplicates: cheap candidates, each verified by aligning the two images."""
