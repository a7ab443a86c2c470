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
    """One place that rows come from: a `path` or Hub id, or `rows` that are already in memory."""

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
    name: str | None = None  # of an evaluation set that gets metrics of its own
    max_samples: int | None = None
    part: str = field(default="", repr=False)  # these two are filled in when it is opened: the slice of `split`,
    streams: bool = field(default=False, repr=False)  # and whether it is read as the run goes

    def to_plain(self) -> str | dict[str, Any]:
        given = {key: value for key in _KEYS if (value := getattr(self, key)) is not None}
        return given if len(given) > 1 else self.path


_KEYS = [entry.name for entry in fields(Source) if entry.repr]


def parse_sources(name: str, value: Any) -> tuple[Source, ...]:
    """A path, a mapping with `path`, rows, a `Dataset`, a list of those, or Megatron's `WEIGHT PATH ...`."""
    if name == "eval_data" and type(value) is dict and value and "path" not in value:  # sets by their names
        listed = {key: each if _lists_sources(each) else [each] for key, each in value.items()}
        value = [
            (each if type(each) is dict else {"path": each}) | {"name": key} for key in listed for each in listed[key]
        ]
    if not isinstance(value, list | tuple) or (value and _is_row(value[0])):
        return (_source(name, value),)
    weights, paths = value[::2], value[1::2]
    if len(weights) == len(paths) and all(map(_is_number, weights)) and not any(map(_is_number, paths)):
        value = [{"path": path, "weight": weight} for weight, path in zip(weights, paths, strict=True)]
    return tuple(_source(name, entry) for entry in value)


def _source(name: str, value: Any) -> Source:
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
    if unknown := [key for key in entry if key not in _KEYS]:
        raise InputError(f"{name}: a source has no key {unknown[0]!r}. Its keys are {', '.join(_KEYS)}.")
    if (label := entry.get("name")) is not None and (name != "eval_data" or not re.fullmatch(r"[\w.-]+", str(label))):
        raise InputError(f"{name}: {label!r:.40} cannot be a name. Only eval_data has names, of letters and digits.")
    if (weight := entry.get("weight")) is not None:
        if not _is_number(weight) or not 0 < float(weight) < math.inf:
            raise InputError(f"{name}: the weight of {entry['path']!r:.80} must be above 0, not {weight!r}.")
        entry["weight"] = float(weight)
    if (limit := entry.get("max_samples")) is not None:
        if not str(limit).isdecimal() or not int(limit):
            raise InputError(f"{name}: max_samples must be a whole number above 0, not {limit!r:.40}.")
        entry["max_samples"] = int(limit)
    if (drops := entry.get("drop_system_message")) is not None:
        if str(drops).lower() not in ("true", "false"):
            raise InputError(f"{name}: drop_system_message must be true or false, not {drops!r:.40}.")
        entry["drop_system_message"] = str(drops).lower() == "true"
    if not isinstance(entry.get("columns") or {}, dict):
        raise InputError(f"{name}: `columns` must be a mapping, as in {{prompt: q, completion: a}}.")
    for key in ("prompt_format", "system_prompt"):
        texts = entry[key] if key == "prompt_format" and isinstance(entry.get(key), list) else [entry.get(key) or ""]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"{name}: `{key}` must be a string. In YAML, put quotes around it.")
    entry |= {key: str(entry[key]) for key in ("config", "split", "revision") if entry.get(key) is not None}
    base = _source(name, entry.pop("path"))
    return Source(base.path, rows=base.rows, **entry)


def _lists_sources(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and not _is_row(value[0])


def _is_row(value: Any) -> bool:
    if isinstance(value, list) and value and isinstance(value[0], Mapping):  # a chat, or a source's own rows
        return "role" in value[0] and value[0].keys() <= {"role", "content", "name"}
    return isinstance(value, Mapping) and not ("path" in value and _looks_like_source(value))


def _looks_like_source(value: Mapping[str, Any]) -> bool:
    # A row may have a `path` column of its own, but then it has its text in another one.
    text_columns = {"text", "content", "messages", "conversations", "prompt", "instruction", "question", "chosen"}
    return not text_columns & set(value)


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return not isinstance(value, bool)
