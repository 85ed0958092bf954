"""Stores behind an fsspec URL, which have neither atomic renames nor locks."""
