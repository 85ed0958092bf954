"""A run: its name, its folder and result, and what unattended runs need: skipping, resuming and retention."""
