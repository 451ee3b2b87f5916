"""What is wrong with a data set: duplicates, leaks, shortcuts and too few test images."""
