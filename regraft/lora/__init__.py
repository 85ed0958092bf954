"""Adapters: their files and arithmetic, how one starts, its parents, and other tools' folders."""

from typing import Literal

# The command line needs these before it has imported anything else.
Method = Literal["sum", "svd", "ties", "dare"]
Layout = Literal["text-to-lora", "doc-to-lora"]
