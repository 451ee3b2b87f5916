"""Running notebooks, and what their cells call."""
