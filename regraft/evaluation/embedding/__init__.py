"""Runs embedders: over a corpus, against queries and scored pairs, to mine negatives, and on a file."""
