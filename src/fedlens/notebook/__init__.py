"""Running notebooks, and what their cells call."""

import warnings

# Our progress is plain text, so libraries' wish for notebook widgets is beside the point.
warnings.filterwarnings("ignore", message="IProgress not found")
