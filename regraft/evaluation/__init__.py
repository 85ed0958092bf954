"""Scoring models on held-out rows."""
