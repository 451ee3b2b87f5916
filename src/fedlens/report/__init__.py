"""The tables and sections that the notebooks and the HTML reports share."""
