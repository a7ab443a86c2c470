"""The public names for building and writing settings. Nothing here imports an ML library."""

from truetune.config.build import build_settings, dump_settings, to_plain
from truetune.config.schema import Settings
from truetune.config.sources import Source

__all__ = ["Settings", "Source", "build_settings", "dump_settings", "to_plain"]
