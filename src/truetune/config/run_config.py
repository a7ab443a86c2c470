"""A run's settings in frozen parts, as all code below the public API sees them."""

from dataclasses import Field, dataclass, fields, replace
from typing import Any

from truetune.config.code import Code
from truetune.config.groups.data import DataSettings
from truetune.config.groups.layout import LayoutSettings
from truetune.config.groups.model import AdapterSettings, ModelSettings
from truetune.config.groups.objective import ObjectiveSettings
from truetune.config.groups.output import OutputSettings
from truetune.config.groups.rewards import RewardSettings
from truetune.config.groups.sampling import SamplingSettings
from truetune.config.groups.training import EvaluationSettings, TrainingSettings
from truetune.config.sources import Source
from truetune.objectives import OBJECTIVES, Objective


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """All settings of a run. A function that reads one or two parts takes those, and not the whole.

    The methods take settings by their public, flat names. `config/defaults.py` fills in the late defaults.
    """

    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    adapter: AdapterSettings = AdapterSettings()
    objective: ObjectiveSettings = ObjectiveSettings()
    rewards: RewardSettings = RewardSettings()
    training: TrainingSettings = TrainingSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    sampling: SamplingSettings = SamplingSettings()
    layout: LayoutSettings = LayoutSettings()
    output: OutputSettings = OutputSettings()

    @classmethod
    def of(cls, **values: object) -> "RunConfig":
        """Make a config from values of the right types, unchecked. What a user gives goes through `build_config`."""
        return cls().updated(**values)

    def updated(self, **values: object) -> "RunConfig":
        """Return a copy with these values, unchecked."""
        by_part: dict[str, dict[str, Any]] = {}
        for name, value in values.items():
            by_part.setdefault(_PART_OF[name], {})[name] = value
        return replace(self, **{part: replace(getattr(self, part), **own) for part, own in by_part.items()})

    def with_defaults(self, **defaults: object) -> "RunConfig":
        """Return a copy in which the settings that are still open take these values."""
        return self.updated(**{name: value for name, value in defaults.items() if self.value(name) is None})

    def value(self, name: str) -> Any:
        """Look up a setting whose name is only known at run time."""
        return getattr(getattr(self, _PART_OF[name]), name)

    def changed(self, *names: str) -> list[str]:
        """Return those of `names` that are not at their default."""
        return [name for name in names if self.value(name) != FIELDS[name].default]

    def need(self, *names: str) -> None:
        """Raise `InputError` if one of `names` has no value."""
        for name in names:
            getattr(self, _PART_OF[name]).need(name)

    def values(self) -> dict[str, Any]:
        """Return every setting by its flat name."""
        return {name: self.value(name) for name in FIELDS}

    def to_plain(self, only_changed: bool = False) -> dict[str, Any]:
        """Return the flat, public form, in values that YAML and JSON can hold."""
        names = self.changed(*FIELDS) if only_changed else FIELDS
        return {name: plain_value(self.value(name)) for name in names}

    def objective_for(self, name: str | None = None) -> Objective:
        """Build the run's objective, or the one of that name, from the settings that it reads."""
        objective = OBJECTIVES[name or str(self.objective.objective)]
        values = {field.name: self.value(field.name) for field in fields(objective)}
        return objective(**{key: value for key, value in values.items() if value is not None})

    @property
    def trains(self) -> bool:
        return self.training.trains


GROUPS: tuple[Any, ...] = tuple(part.type for part in fields(RunConfig))
FIELDS: dict[str, Field[Any]] = {field.name: field for group in GROUPS for field in fields(group)}
ALIASES = {alias: name for name, field in FIELDS.items() for alias in field.metadata["aliases"]}
_PART_OF = {field.name: part.name for part in fields(RunConfig) for field in fields(getattr(RunConfig, part.name))}


def plain_value(value: object) -> Any:
    """Return a setting's value as YAML and JSON can hold it."""
    if isinstance(value, Source):
        return value.to_plain()
    if isinstance(value, Code):
        return value.name
    if isinstance(value, tuple):
        return [plain_value(entry) for entry in value]
    return value
