"""Typed settings, from Python, YAML or flags. Nothing here imports an ML library, so errors are instant."""

from truetune.settings.build import build_settings, dump_settings, to_plain
from truetune.settings.schema import Settings
from truetune.settings.sources import Source

__all__ = ["Settings", "Source", "build_settings", "dump_settings", "to_plain"]
