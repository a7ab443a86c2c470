"""The flat, public form of the settings. Nothing here imports an ML library, and no code below `api` reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from truetune.config import (
    AdapterSettings,
    DataSettings,
    EvaluationSettings,
    LayoutSettings,
    ModelSettings,
    ObjectiveSettings,
    OutputSettings,
    RewardSettings,
    RunConfig,
    SamplingSettings,
    Source,
    TrainingSettings,
    build_config,
    dump_config,
)
from truetune.config.editors import takes_settings
from truetune.config.keywords import SettingKeywords

__all__ = ["Settings", "Source", "build_settings", "dump_settings", "to_plain"]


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
    """A run's settings, each an attribute. `build_settings` makes and checks them.

    `None` stands for a default that depends on the model, the data or the machine.

    Examples:
        >>> truetune.train("run.yaml").settings.learning_rate
        0.0002
    """

    @classmethod
    def from_config(cls, config: RunConfig) -> "Settings":
        """Flatten the parts that the rest of the package reads."""
        return cls(**config.values())

    def to_config(self) -> RunConfig:
        """Divide the settings into those parts."""
        return RunConfig.of(**vars(self))


@takes_settings
def build_settings(file: str | Path | Settings | None = None, /, **overrides: Unpack[SettingKeywords]) -> Settings:
    """Read and check settings. No model or data is opened.

    Args:
        file: A YAML file, truetune's or another trainer's, or other settings.
        **overrides: Settings, which override those of `file`.

    Returns:
        The settings, which every function of the API takes in place of a file.

    Raises:
        InputError: With all the problems that were found.

    Examples:
        >>> base = build_settings("run.yaml", lora_r=16)
        >>> for rate in (1e-4, 3e-4):
        ...     truetune.train(base, learning_rate=rate)
    """
    return Settings.from_config(build_config(file, **overrides))


def to_plain(settings: Settings, only_changed: bool = False) -> dict[str, Any]:
    """Turn settings into values that YAML and JSON can hold.

    Args:
        settings: What `build_settings` or a result gave.
        only_changed: Leave out those that are at their default.

    Returns:
        The values by the settings' names.

    Examples:
        >>> to_plain(build_settings(lr=1e-4), only_changed=True)
        {'learning_rate': 0.0001}
    """
    return settings.to_config().to_plain(only_changed)


def dump_settings(settings: Settings, only_changed: bool = False) -> str:
    """Write settings as YAML.

    Args:
        settings: What `build_settings` or a result gave.
        only_changed: Leave out those that are at their default.

    Returns:
        The text of a file that `build_settings` and every command read.

    Examples:
        >>> Path("run.yaml").write_text(dump_settings(settings, only_changed=True))
    """
    return dump_config(settings.to_config(), only_changed)
