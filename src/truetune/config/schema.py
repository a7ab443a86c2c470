"""All settings, flat."""

from dataclasses import dataclass

from truetune.config.combinations import FOUR_BIT_OPTIONS
from truetune.config.groups.data import DataSettings
from truetune.config.groups.layout import LayoutSettings
from truetune.config.groups.model import AdapterSettings, ModelSettings
from truetune.config.groups.objective import ObjectiveSettings
from truetune.config.groups.output import OutputSettings
from truetune.config.groups.rewards import RewardSettings
from truetune.config.groups.sampling import SamplingSettings
from truetune.config.groups.training import EvaluationSettings, TrainingSettings
from truetune.config.run_config import ALIASES as ALIASES
from truetune.config.run_config import FIELDS as FIELDS
from truetune.config.run_config import GROUPS as GROUPS
from truetune.config.run_config import RunConfig


@dataclass(frozen=True, kw_only=True)
class Settings(
    OutputSettings,
    LayoutSettings,
    SamplingSettings,
    EvaluationSettings,
    TrainingSettings,
    RewardSettings,
    ObjectiveSettings,
    AdapterSettings,
    DataSettings,
    ModelSettings,
):
    """A run's settings. `None` stands for a default that depends on the model, the data or the machine."""

    def to_config(self) -> RunConfig:
        """Divide the settings into the parts that the rest of the package reads."""
        return RunConfig.of(**vars(self))


DEPENDENT = {"load_in_4bit": FOUR_BIT_OPTIONS}
