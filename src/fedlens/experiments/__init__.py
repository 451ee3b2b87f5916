"""A run from start to finish: simulation, tracking and the stored result."""
