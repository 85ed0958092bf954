"""Merges an adapter into its base, and verifies the files."""
