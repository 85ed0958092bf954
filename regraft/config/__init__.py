"""The config: its schema, and how files, overrides and the environment are resolved into it."""

from regraft.config.loading import load_config
from regraft.config.schema import Config

__all__ = ["Config", "load_config"]
