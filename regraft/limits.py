"""What regraft refuses to read. Each is far above real use, and below each, time is linear and memory flat."""

MIB = 2**20

ROW_CHARACTERS = 32 * MIB
NESTING = 64
CONFIG_BYTES = MIB
CONFIG_VALUES = 100_000
"""With every YAML alias expanded."""
EXPANSION, FREE_BYTES = 300, 256 * MIB
"""A compressed file may expand to so many bytes, or to so many times its size if that is more."""


def expands_too_far(compressed: int, expanded: int) -> bool:
    return expanded > max(FREE_BYTES, EXPANSION * compressed)
