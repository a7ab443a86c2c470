"""Typed settings, from Python, YAML or flags. Nothing here imports an ML library, so errors are instant."""

from truetune.config.build import build_config, dump_config
from truetune.config.groups.data import DataSettings
from truetune.config.groups.layout import LayoutSettings
from truetune.config.groups.model import AdapterSettings, ModelSettings
from truetune.config.groups.objective import ObjectiveSettings
from truetune.config.groups.output import OutputSettings
from truetune.config.groups.rewards import RewardSettings
from truetune.config.groups.sampling import SamplingSettings
from truetune.config.groups.training import EvaluationSettings, TrainingSettings
from truetune.config.run_config import FIELDS, RunConfig
from truetune.config.sources import Source

__all__ = [
    "FIELDS",
    "AdapterSettings",
    "DataSettings",
    "EvaluationSettings",
    "LayoutSettings",
    "ModelSettings",
    "ObjectiveSettings",
    "OutputSettings",
    "RewardSettings",
    "RunConfig",
    "SamplingSettings",
    "Source",
    "TrainingSettings",
    "build_config",
    "dump_config",
]
