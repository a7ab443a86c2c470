"""Loose names and values to checked settings, and those back to YAML or a command line."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import Any

import yaml

from truetune import notices
from truetune.config import combinations
from truetune.config.checks import bad_values
from truetune.config.dialects import OWN, dialect_of
from truetune.config.dialects.spelling import canonical, is_setting, plain_key
from truetune.config.dialects.translation import Dialect, Translation
from truetune.config.groups.objective import DECLARED, ObjectiveSettings
from truetune.config.groups.part import Part
from truetune.config.paths import settings_file, urls_in
from truetune.config.run_config import RunConfig, plain_value
from truetune.config.values import convert, validate
from truetune.config.yaml_file import read_yaml
from truetune.errors import InputError, check_version
from truetune.notices import Notice, notice
from truetune.objectives import OBJECTIVES
from truetune.passed import INPUTS

Base = str | Path | RunConfig | Part | None  # a file, or settings that are built: the public `Settings` is a `Part`

FORMAT_VERSION = 1
# Two ways to say one thing. An override in one way replaces what the file says in the other.
_FORMS = (
    ({"batch_size"}, {"per_device_train_batch_size", "gradient_accumulation_steps"}),
    (
        {"batch_tokens", "batch_tokens_per_device"},
        {"batch_size", "per_device_train_batch_size", "gradient_accumulation_steps"},
    ),
    ({"num_train_epochs"}, {"max_steps"}),
    ({"eval_data"}, {"eval_fraction"}),
)
_LISTED_PROBLEMS = 40
FLAG = re.compile(r"--|[A-Za-z][\w-]*=")  # how a flag starts, and so a bare value may not


def build_config(base: Base = None, /, **overrides: object) -> RunConfig:
    """Read and check a YAML file, truetune's or another trainer's, or other settings, with `overrides` on top."""
    path = None if isinstance(base, RunConfig | Part) else base
    in_file = {} if path is None else _read_file(path)
    dialect = OWN
    if not isinstance(base, RunConfig | Part):
        dialect = dialect_of([*map(plain_key, in_file)], [*map(plain_key, overrides)])
    is_stored = in_file.pop("format_version", None) is not None
    if dialect is not OWN:
        for key in [key for key in overrides if path is None or _is_theirs(dialect, plain_key(key))]:
            in_file[plain_key(key)] = overrides.pop(key)
    on_top = Translation(OWN, overrides, convert, {}, Path())
    below = Translation(dialect, in_file, convert, {} if dialect is OWN else on_top.values, Path(path or ""))

    values = _overridden(_values_of(base) or below.values, on_top.values, overrides)
    place = f"{path}: " if path else ""
    unread = [replace(problem, text=place + problem.text) for problem in below.problems] + on_top.problems
    if unread:  # a setting that seems to be missing may be one of those, but two that conflict are sure
        _refuse([*unread, *combinations.conflicts(RunConfig.of(**values))])
    config = RunConfig.of(**(_in_tokens(values, below) if below.packs else values))
    switches = combinations.switches_needed(config)
    config = config.updated(**dict.fromkeys(switches, True))
    _refuse([*combinations.problems(config), *bad_values(config), *urls_in(config)])
    for record in switches.values():
        notices.send(record)
    _say_how_read(config, below, on_top)
    _say_surprises(config, asked=on_top.values if is_stored else below.values | on_top.values)
    return config


def _values_of(base: Base) -> dict[str, Any]:
    """Return the values of settings that are built already. A file has none."""
    if isinstance(base, RunConfig):
        return base.values()
    if isinstance(base, Part):
        return dict(vars(base))
    return {}


def _overridden(values: dict[str, Any], on_top: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Put `on_top` over `values`. `keys` are the overrides as they were spelt."""
    for first, second in _FORMS:
        for form, other in ((first, second), (second, first)):
            if any(on_top.get(name) is not None for name in form):
                values = {name: value for name, value in values.items() if name not in other}
    if any(canonical(key) == values.get("precision") for key in keys):  # as in --bf16 false
        values = values | {"precision": "fp32"}
    return values | on_top


def _is_theirs(dialect: Dialect, flag: str) -> bool:
    return flag in dialect.own_flags or (not is_setting(flag) and dialect.rule(flag) is not None)


def _refuse(problems: list[Notice]) -> None:
    """Raise one error for all the problems, if there are any."""
    problems = list(dict.fromkeys(problems))
    if len(problems) == 1:
        raise InputError.from_notice(problems[0])
    if problems:
        lines = [f"The settings have {len(problems):,} problems:", *map(str, problems[:_LISTED_PROBLEMS])]
        raise InputError("\n  ".join(lines), settings=[name for problem in problems for name in problem.settings])


def _in_tokens(values: dict[str, Any], translation: Translation) -> dict[str, Any]:
    """Other trainers' packing fills each sequence with rows, so their batch size is a number of tokens."""
    if values.get("batch_size") or values.get("batch_tokens"):
        return values
    sequences = values.pop("per_device_train_batch_size") * (values.pop("gradient_accumulation_steps", None) or 1)
    tokens = sequences * values["max_length"]
    translation.notes.append(f"With packing, a step is {sequences} x {values['max_length']:,} tokens on each device.")
    return values | {"batch_tokens": tokens, "batch_tokens_per_device": True}


def _say_how_read(config: RunConfig, below: Translation, on_top: Translation) -> None:
    if below.dialect is not OWN:
        taken = [f"{name} {plain_value(config.value(name))}" for name in config.changed(*below.defaults)]
        defaults = f", with its defaults: {', '.join(taken)}" if taken else ""
        notice("dialect", f"Read as a config of {below.dialect.title}{defaults}.")
    ignored = dict.fromkeys([*below.ignored, *on_top.ignored])
    if ignored:
        notice("keys_ignored", f"Ignored, as truetune needs none of them for the same result: {', '.join(ignored)}.")
    for note in dict.fromkeys([*below.notes, *on_top.notes]):
        notice("dialect_differs", note)


def _say_surprises(config: RunConfig, asked: Mapping[str, object]) -> None:
    """Speak of the settings, among those `asked` for, that do less than their names suggest."""
    if asked.get("packing") and not config.training.batch_tokens:
        notice(
            "packing_keeps_steps",
            "packing only saves compute here: a step still holds batch_size rows. Other trainers' packing fills each "
            "sequence with rows.",
            remedy="For steps of that size, set `batch_tokens` to the batch size times `max_length`.",
            settings=["batch_size"],
        )
    if asked.get("hub_model_id") and not config.output.push_to_hub:
        notice(
            "no_upload",
            f"Nothing is uploaded to {config.output.hub_model_id} without push_to_hub, now or in truetune export.",
            settings=["hub_model_id", "push_to_hub"],
        )


def check_declared(settings: ObjectiveSettings, objective: str) -> None:
    """Check the settings against one objective's own types.

    A setting that objectives share takes the values of them all, until the objective is known.
    """
    for name in settings.changed(*DECLARED):
        if objective not in DECLARED[name]:
            raise InputError(
                f"{name} is for {', '.join(DECLARED[name])}, but this run's objective is {objective}. "
                f"Check the data's shape with truetune inspect, or leave {name} out."
            )
        validate(f"With {objective}, {name}", DECLARED[name][objective].type, getattr(settings, name))


def objectives_taking(settings: ObjectiveSettings) -> list[str]:
    """Return the objectives that have all the objectives' settings that are given, and take those values."""
    found = []
    for objective in OBJECTIVES:
        with suppress(InputError):
            check_declared(settings, objective)
            found.append(objective)
    return found


def dump_config(config: RunConfig, only_changed: bool = False) -> str:
    """Return the text of a run.yaml."""
    values = {"format_version": FORMAT_VERSION} | config.to_plain(only_changed)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def to_command(config: RunConfig, command: str = "train") -> str:
    """Return the shell command that gives these settings."""
    words = ["truetune", command]
    for name, value in config.to_plain(only_changed=True).items():
        entries = value if isinstance(value, list) else [value]
        for entry in entries:
            text = entry if isinstance(entry, str) else dumps(entry)
            if FLAG.match(text) or text == "-h":  # on its own, it would be read as a flag
                words.append(f"--{name}={text}")
            else:
                words += [f"--{name}", text]
    return shlex.join(words)


def _read_file(file: str | Path) -> dict[str, Any]:
    file = settings_file(file)
    values = read_yaml(file)
    version = str(values.get("format_version", FORMAT_VERSION))
    check_version(str(file), int(version) if version.isdecimal() else version, FORMAT_VERSION)
    if Path(file).name == "run.yaml" and Path(file).with_name("state.json").is_file():
        folder = Path(file).parent  # the run may have been moved
        values = _moved_along(values, Path(str(values.get("output_dir"))), folder.absolute())
        values["output_dir"] = str(folder)
    return values


def _moved_along(value: object, before: Path, now: Path) -> Any:
    """Follow the paths of what moved with a run: what it keeps in its own folder, and its neighbours that are gone."""
    if isinstance(value, dict):
        return {key: _moved_along(entry, before, now) for key, entry in value.items()}
    if isinstance(value, list):
        return [_moved_along(entry, before, now) for entry in value]
    if not isinstance(value, str) or not Path(value).is_absolute():
        return value
    if Path(value).parent == before / INPUTS:
        return str(now / INPUTS / Path(value).name)
    if before == now or before.anchor != Path(value).anchor or os.path.lexists(value):
        return value
    moved = os.path.normpath(now / os.path.relpath(value, before))
    return moved if os.path.lexists(moved) else value
