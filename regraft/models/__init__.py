"""Base models: finding, pinning and loading them, their tokenizers, and regraft's metadata."""
