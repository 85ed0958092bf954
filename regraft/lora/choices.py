"""The tools' choices, apart from the tools, which need torch."""

from typing import Literal

Method = Literal["sum", "svd", "ties", "dare"]
Layout = Literal["text-to-lora", "doc-to-lora"]
