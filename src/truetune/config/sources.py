"""The forms that `data` and `eval_data` can take."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from truetune.errors import InputError


@dataclass(frozen=True)
class Source:
    """One place that rows come from, for `data` or `eval_data`. What it leaves open follows the run's settings.

    Attributes:
        path: A file, folder, glob, Hub dataset or Megatron prefix.
        weight: Its share of a blend, relative to the other sources' weights.
        config: The config of a Hub dataset.
        split: The split of a Hub dataset or saved dataset, or a slice such as `train[:10%]`.
        revision: A branch, tag or commit of a Hub dataset.
        columns: Which column plays each part.
        rows: Rows that are in memory, in place of `path`.
        prompt_format: Makes the prompt from columns.
        system_prompt: The system message of each chat that has none.
        drop_system_message: Leave out each chat's own system message.
        name: The name of an evaluation set that gets metrics of its own.
        max_samples: Read only the first so many rows.

    Examples:
        >>> data = [Source("tickets.csv", weight=3), Source("chats.jsonl", weight=1)]
    """

    path: str = ""
    weight: float | None = None
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    columns: dict[str, str] | None = None
    rows: Any = field(default=None, compare=False, repr=False)
    prompt_format: str | list[str] | None = None
    system_prompt: str | None = None
    drop_system_message: bool | None = None
    name: str | None = None
    max_samples: int | None = None
    part: str = field(default="", repr=False)  # these two are filled in when it is opened: the slice of `split`,
    streams: bool = field(default=False, repr=False)  # and whether it is read as the run goes

    def to_plain(self) -> str | dict[str, Any]:
        """Return the source as run.yaml holds it: its path, or a mapping if it has more."""
        given = {key: getattr(self, key) for key in _KEYS if getattr(self, key) is not None}
        return given if len(given) > 1 else self.path


_KEYS = [entry.name for entry in fields(Source) if entry.repr]


def parse_sources(name: str, value: object) -> tuple[Source, ...]:
    """Read a path, a mapping with `path`, rows, a `Dataset`, a list of those, or Megatron's `WEIGHT PATH ...`."""
    if name == "eval_data" and type(value) is dict and value and "path" not in value:
        value = _named_sets(value)
    if not isinstance(value, list | tuple) or (value and _is_row(value[0])):
        return (_source(name, value),)
    weights = value[::2]
    paths = value[1::2]
    if len(weights) == len(paths) and all(map(_is_number, weights)) and not any(map(_is_number, paths)):
        value = [{"path": path, "weight": weight} for weight, path in zip(weights, paths, strict=True)]
    return tuple(_source(name, entry) for entry in value)


def _named_sets(sets: dict[str, Any]) -> list[dict[str, Any]]:
    """Turn evaluation sets by their names into one list of sources, each with its set's name."""
    described = []
    for name, given in sets.items():
        sources = given if _lists_sources(given) else [given]
        for source in sources:
            entry = source if type(source) is dict else {"path": source}
            described.append(entry | {"name": name})
    return described


def _source(name: str, value: object) -> Source:
    if isinstance(value, Source):
        return value
    if isinstance(value, str | os.PathLike):
        if not os.fspath(value):
            raise InputError(f"{name} is empty. Name a file, a folder or a Hub dataset.")
        return Source(os.fspath(value))
    if isinstance(value, Mapping) and "path" in value:
        return _described_source(name, dict(value))
    if type(value) is dict or not hasattr(value, "__iter__"):
        raise InputError(f"{name}: expected a path, a mapping with `path`, or a list of rows; got {value!r:.80}")
    return Source(rows=value)


def _described_source(name: str, entry: dict[str, Any]) -> Source:
    """Check a mapping with `path`, and read the values that a file or a flag gives as text."""
    unknown = [key for key in entry if key not in _KEYS]
    if unknown:
        raise InputError(f"{name}: a source has no key {unknown[0]!r}. Its keys are {', '.join(_KEYS)}.")
    path = entry.pop("path")
    given = {key: value for key, value in entry.items() if value is not None}
    if "name" in given and (name != "eval_data" or not re.fullmatch(r"[\w.-]+", str(given["name"]))):
        raise InputError(
            f"{name}: {given['name']!r:.40} cannot be a name. Only eval_data has names, of letters and digits.",
            settings=["eval_data"],
        )
    if "weight" in given:
        given["weight"] = _weight(name, path, given["weight"])
    if "max_samples" in given:
        given["max_samples"] = _max_samples(name, given["max_samples"])
    if "drop_system_message" in given:
        given["drop_system_message"] = _drop_system_message(name, given["drop_system_message"])
    if not isinstance(given.get("columns") or {}, dict):
        raise InputError(f"{name}: `columns` must be a mapping, as in {{prompt: q, completion: a}}.")
    formats = given.get("prompt_format") or ""
    _check_texts(name, "prompt_format", formats if isinstance(formats, list) else [formats])
    _check_texts(name, "system_prompt", [given.get("system_prompt") or ""])
    given |= {key: str(given[key]) for key in ("config", "split", "revision") if key in given}
    base = _source(name, path)
    return Source(base.path, rows=base.rows, **given)


def _weight(name: str, path: object, weight: Any) -> float:
    if not _is_number(weight) or not 0 < float(weight) < math.inf:
        raise InputError(f"{name}: the weight of {path!r:.80} must be above 0, not {weight!r}.")
    return float(weight)


def _max_samples(name: str, limit: object) -> int:
    if not str(limit).isdecimal() or not int(str(limit)):
        raise InputError(f"{name}: max_samples must be a whole number above 0, not {limit!r:.40}.")
    return int(str(limit))


def _drop_system_message(name: str, drops: object) -> bool:
    if str(drops).lower() not in ("true", "false"):
        raise InputError(f"{name}: drop_system_message must be true or false, not {drops!r:.40}.")
    return str(drops).lower() == "true"


def _check_texts(name: str, key: str, texts: list[object]) -> None:
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{name}: `{key}` must be a string. In YAML, put quotes around it.")


def _lists_sources(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and not _is_row(value[0])


def _is_row(value: object) -> bool:
    if isinstance(value, list) and value and isinstance(value[0], Mapping):  # a chat, or a source's own rows
        return "role" in value[0] and value[0].keys() <= {"role", "content", "name"}
    return isinstance(value, Mapping) and not ("path" in value and _looks_like_source(value))


def _looks_like_source(value: Mapping[str, object]) -> bool:
    # A row may have a `path` column of its own, but then it has its text in another one.
    text_columns = {"text", "content", "messages", "conversations", "prompt", "instruction", "question", "chosen"}
    return not text_columns & set(value)


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return not isinstance(value, bool)
