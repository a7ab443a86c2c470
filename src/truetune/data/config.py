"""The settings that decide which rows are read, and which of their tokens are trained."""

from dataclasses import dataclass, field, fields
from datetime import datetime
from functools import lru_cache
from pathlib import Path

import yaml

from truetune.config import DataSettings, RunConfig
from truetune.errors import InputError


@dataclass(frozen=True, kw_only=True)
class DataConfig(DataSettings):
    """The data settings, with what other parts of a run mean for its rows.

    How the model is prompted is read from `Prompting`, which also has what the model brings.
    """

    columns: dict[str, str] = field(default_factory=dict)
    max_length: int = 2048
    min_length: int = 0
    objective: str | None = None  # None until the rows have chosen it
    shuffle: bool = True
    seed: int = 0
    has_environment: bool = False  # it can give a prompt to a row that has none
    has_agent: bool = False  # it reads the rows, and makes its own prompts
    given: frozenset[str] = frozenset()  # the data settings that are not at their default

    @classmethod
    def of(cls, config: RunConfig) -> "DataConfig":
        """Take the settings from a run's. One that is still open gets the field's default."""
        names = [each.name for each in fields(DataSettings)]
        values = {name: config.value(name) for name in names if config.value(name) is not None}
        values["streaming"] = config.data.streaming and config.trains
        return cls(
            **values,
            objective=config.objective.objective,
            shuffle=config.training.shuffle,
            seed=config.training.seed,
            has_environment=bool(config.rewards.environment_factory),
            has_agent=config.rewards.has_agent,
            given=frozenset(config.changed(*names)),
        )

    def changed(self, *names: str) -> list[str]:
        """Return those of `names` that are not at their default."""
        return [name for name in names if name in self.given]

    @property
    def shuffle_seed(self) -> int | None:
        return self.seed if self.shuffle else None

    @property
    def skips_bad_rows(self) -> bool:
        return self.bad_rows == "skip"


def template_date(config: RunConfig) -> str:
    """Return the day that the template takes for today. A run keeps its first, to resume on the same examples."""
    date = config.data.template_date or _stored_date(config.output.output_dir)
    if not date:
        return datetime.now().date().isoformat()
    try:
        return datetime.fromisoformat(date).date().isoformat()
    except ValueError:
        raise InputError(
            f"template_date: {date!r} is not a date such as 2026-01-31.", settings=["template_date"]
        ) from None


def _stored_date(output_dir: str | None) -> str | None:
    if not output_dir:
        return None
    try:
        return _date_in(Path(output_dir, "run.yaml").expanduser().read_bytes())
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return None


@lru_cache(maxsize=1)  # each of a run's encoders asks, and YAML is slow to parse
def _date_in(settings: bytes) -> str | None:
    date = yaml.safe_load(settings)["template_date"]
    return str(date) if date else None
