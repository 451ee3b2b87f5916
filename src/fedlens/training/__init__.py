"""One site's optimisation."""
