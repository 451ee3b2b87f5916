"""Where things are kept on disk, and how they are written safely."""
