"""regraft's training speed against its peers'. docs/performance.md has the method and the results."""
