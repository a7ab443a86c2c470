"""Settings on the command line: `--key value`, `--key-name=value`, `key=value`, after an optional YAML file."""

import re
import shlex
from collections import deque
from collections.abc import Sequence
from json import dumps
from typing import Any

from truetune.errors import InputError
from truetune.settings.build import build_settings, canonical, check_spelling, kind, to_plain
from truetune.settings.schema import Settings

_ASSIGNMENT = re.compile(r"[A-Za-z][\w-]*=")
_BOOLEANS = {"true", "false", "yes", "no", "on", "off", "1", "0"}


def settings_from_flags(arguments: Sequence[str]) -> Settings:
    file, values = parse_flags(arguments)
    return build_settings(file, **values)


def parse_flags(arguments: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """The settings file, if one is named, and the values given. A later flag wins; a list's flags add up."""
    file = None
    values: dict[str, Any] = {}
    rest = deque(arguments)
    while rest:
        word = rest.popleft()
        if word.startswith("--") or _ASSIGNMENT.match(word):
            name, value = _read_flag(word, rest)
            values[name] = values.get(name, []) + value if kind(name) is tuple else value
            check_spelling(word.removeprefix("--").partition("=")[0], value)
        elif file is None and not word.startswith("-") and (not values or _is_yaml(word)):
            file = word
        else:
            raise InputError(f"Unexpected {word!r}. Give a setting as --key value or key=value.")
    return file, values


def to_command(settings: Settings, command: str = "train") -> str:
    """The shell command that gives these settings."""
    words = ["truetune", command]
    for name, value in to_plain(settings, only_changed=True).items():
        for entry in value if isinstance(value, list) else [value]:
            text = entry if isinstance(entry, str) else dumps(entry)
            ambiguous = text.startswith("--") or _ASSIGNMENT.match(text)
            words += [f"--{name}={text}"] if ambiguous else [f"--{name}", text]
    return shlex.join(words)


def _read_flag(word: str, rest: deque[str]) -> tuple[str, Any]:
    key, equals, value = word.removeprefix("--").partition("=")
    if not equals and key.startswith(("no-", "no_")) and kind(name := canonical(key[3:])) is bool:
        return name, False
    name = canonical(key)
    if equals:
        return name, [value] if kind(name) is tuple else value
    if kind(name) is bool:
        return name, rest.popleft() if rest and rest[0].lower() in _BOOLEANS else True
    if not rest or rest[0].startswith("--"):
        raise InputError(f"--{key} needs a value.")
    words = [rest.popleft()]
    if kind(name) is not tuple:
        return name, words[0]
    while rest and not (rest[0].startswith("--") or _ASSIGNMENT.match(rest[0]) or _is_yaml(rest[0])):
        words.append(rest.popleft())
    return name, words


def _is_yaml(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml"))
