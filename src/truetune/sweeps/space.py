"""What a sweep varies: a range or some choices for each setting."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from truetune.config import FIELDS, RunConfig, build_config
from truetune.config.dialects.spelling import canonical, meant
from truetune.config.values import convert
from truetune.errors import InputError

Value = str | int | float | bool | None
Over = str | Iterable[str] | Mapping[str, str | Sequence[Value]]

_RANGE = re.compile(r"[\d.eE+-]*\d\.\.[\d.eE+-]+")
_LOG_RATIO = 10  # a range this wide is searched on a log scale
_EXAMPLE = "as in learning_rate=1e-5..1e-3 or lora_r=8,32"
_THE_SAME_IN_ALL = ("output_dir", "run_name", "nproc", "device", "eval_data", "eval_fraction", "split")
_CHOOSE_THE_HELD_OUT = ("seed", "data", "max_samples")  # where those rows are taken from `data`


@dataclass(frozen=True)
class Dimension:
    """One setting's values: its choices, or the two ends of its range."""

    name: str
    values: tuple[Value, ...]
    is_range: bool = False

    @property
    def ends(self) -> tuple[float, float]:
        low, high = self.values
        assert isinstance(low, int | float) and isinstance(high, int | float)
        return low, high

    @property
    def is_log(self) -> bool:
        return self.is_range and 0 < _LOG_RATIO * self.ends[0] <= self.ends[1] * (1 + 1e-9)

    @property
    def is_whole(self) -> bool:
        return isinstance(self.values[0], int)


def read_space(over: Over, base: RunConfig) -> list[Dimension]:
    """Read what to vary, and refuse any value that its setting would refuse beside the `base` settings.

    Examples:
        >>> read_space(["learning_rate=1e-5..1e-3", "lora_r=8,32"], config)[1].values
        (8, 32)
    """
    dimensions = [_dimension(_setting(key), values) for key, values in _entries(over)]
    if not dimensions:
        raise InputError(f"over: name at least one setting to vary, {_EXAMPLE}.")
    names = [dimension.name for dimension in dimensions]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"over: {name} is named twice.")
        if name in _CHOOSE_THE_HELD_OUT and not base.data.eval_data:
            text = f"over: {name} changes which rows are held out, so the trials could not be compared."
            raise InputError(text, remedy="Give them all the same rows with `eval_data`.")
    firsts = {dimension.name: dimension.values[0] for dimension in dimensions}
    for dimension in dimensions:
        for value in dimension.values:
            build_config(base, **firsts | {dimension.name: value})
    return dimensions


def _entries(over: Over) -> list[tuple[str, str | Sequence[Value]]]:
    if isinstance(over, Mapping):
        return list(over.items())
    entries: list[tuple[str, str | Sequence[Value]]] = []
    for word in over.split() if isinstance(over, str) else over:
        key, equals, values = str(word).partition("=")
        if not equals:
            raise InputError(f"over: {word!r} gives no values. Write them {_EXAMPLE}.")
        entries.append((key, values))
    return entries


def _setting(key: str) -> str:
    name = canonical(key)
    if name not in FIELDS:
        nearest = meant(name, FIELDS)
        raise InputError(f"over: {key!r} is not a setting." + (f" Did you mean {nearest}?" if nearest else ""))
    if name in _THE_SAME_IN_ALL:
        raise InputError(f"over: {name} cannot vary, since trials could then not be placed or compared.")
    return name


def _dimension(name: str, given: str | Sequence[Value]) -> Dimension:
    if isinstance(given, str) and _RANGE.fullmatch(given):
        low, high = (convert(name, end) for end in given.split("..", 1))
        if not isinstance(low, int | float) or low >= high:
            raise InputError(f"over: {name}={given} is no range. Write the lower end first, {_EXAMPLE}.")
        return Dimension(name, (low, high), is_range=True)
    listed = given.split(",") if isinstance(given, str) else given
    if not isinstance(listed, Sequence) or not all(isinstance(value, Value) for value in listed):
        raise InputError(f"over: {name} needs a range, or a list of numbers or strings, {_EXAMPLE}.")
    choices = tuple(dict.fromkeys(_plain(name, value) for value in listed))
    if len(choices) < 2:
        raise InputError(f"over: {name} has one value, so nothing varies. Give it as a setting, or write {_EXAMPLE}.")
    return Dimension(name, choices)


def _plain(name: str, value: Value) -> Value:
    """Return a value in its setting's type. One of a richer type, such as a data source, stays as it was written."""
    converted = convert(name, value)
    if isinstance(converted, Value):
        return converted
    return value
