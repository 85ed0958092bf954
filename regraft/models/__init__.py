"""Base models, tokenizers, adapters and merging."""
