"""A real site: its folder, its policy, and its answers."""
