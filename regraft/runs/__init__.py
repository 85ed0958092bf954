"""A run: its name, its folder, and what it reports."""
