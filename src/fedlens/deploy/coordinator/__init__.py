"""The coordinator: its folder, its service, and runs that see only what the sites send."""
