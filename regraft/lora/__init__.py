"""Adapters as tensors and files, and the arithmetic on them. Nothing here needs a base model."""
