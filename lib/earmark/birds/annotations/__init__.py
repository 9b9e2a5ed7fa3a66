"""Reading annotation files, and assigning them to recordings."""
