"""Reading a site: its layout, its label sheet, or a generator or download in their place."""
