"""Flags and help for every command, on argparse."""

import argparse
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from truetune.errors import InputError
from truetune.settings.build import PRECISION_FLAGS, build_settings, canonical, check_ratio, kind
from truetune.settings.flags import FLAG
from truetune.settings.manual import default_text, help_text
from truetune.settings.schema import FIELDS, GROUPS, Settings

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_YAML = (".yaml", ".yml")


class HelpShown(SystemExit):
    """The command printed its help, and has nothing more to do."""


class Parser(argparse.ArgumentParser):
    """Takes `--key value`, `--key-name=value` and `key=value`; a switch also stands alone, or as `--no-key`."""

    def __init__(self, command: str, description: str, **details: Any) -> None:
        formatter = partial(argparse.HelpFormatter, max_help_position=36)
        super().__init__(f"truetune {command}", description=description, formatter_class=formatter, **details)
        self.allow_abbrev = False
        self._kinds: dict[str, type] = {}

    def option(self, name: str, help: str, **details: Any) -> None:
        self._kinds[name] = str
        self.add_argument(f"--{name}", help=help, **details)

    def switch(self, name: str, help: str, default: bool = False) -> None:
        self.option(name, help, type=_boolean, nargs="?", default=default, metavar="true|false")
        self._kinds[name] = bool

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        return self.parse_args(list(self._respelled(deque(arguments))))

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[:1].upper()}{message[1:]}. See {self.prog} --help.")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise HelpShown(status)

    def _name(self, key: str) -> str | None:
        name = key.lower().replace("-", "_")
        return name if name in self._kinds else None

    def _respelled(self, rest: deque[str]) -> Iterator[str]:
        """Each flag as `--name=value`, which argparse reads alike whatever the value looks like."""
        while rest:
            word = rest.popleft()
            key, equals, value = word.removeprefix("--").partition("=")
            negated = self._name(key[3:]) if word.startswith(("--no-", "--no_")) and not equals else None
            if negated and self._kinds[negated] is bool:
                yield f"--{negated}=false"
            elif FLAG.match(word) and (name := self._name(key)):
                yield from (f"--{name}={each}" for each in ([value] if equals else self._values(name, rest)))
            else:
                yield word

    def _values(self, name: str, rest: deque[str]) -> Iterator[str]:
        if self._kinds[name] is bool:
            yield rest.popleft() if rest and rest[0].lower() in _BOOLEANS else "true"
        else:
            yield rest.popleft() if rest and not rest[0].startswith("--") else self.error(f"--{name} needs a value")
        while self._kinds[name] is tuple and rest and not (FLAG.match(rest[0]) or rest[0].lower().endswith(_YAML)):
            yield rest.popleft()


class SettingsParser(Parser):
    """For a command that takes a run's settings. `parse` gives `file` and `settings` beside the command's options."""

    def __init__(self, command: str, description: str) -> None:
        how = "Give a setting as --key value, --key-name value or key=value. It overrides the YAML file."
        super().__init__(command, f"{description} {how}", usage="%(prog)s [RUN.yaml] [settings]")
        self.add_argument("file", nargs="?", help=argparse.SUPPRESS)
        for group in GROUPS:
            section = self.add_argument_group(group.__doc__)
            for field in fields(group):
                default = default_text(field)
                text = help_text(field) + (f" Default: {default}." if default else "")
                section.add_argument(f"--{field.name}", action=_Setting, help=text.replace("`", "").replace("%", "%%"))
        for name in (*PRECISION_FLAGS, "warmup_ratio"):
            self.add_argument(f"--{name}", action=_Setting, help=argparse.SUPPRESS)
        self._kinds |= {name: kind(name) for name in (*FIELDS, *PRECISION_FLAGS)} | {"warmup_ratio": float}

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        words = ["--help"] if {"-h", "--help"} & set(arguments) else list(self._respelled(deque(arguments)))
        options, stray = self.parse_known_args(words, argparse.Namespace(settings={}))
        file = options.file
        if file and file != arguments[0] and not (file.lower().endswith(_YAML) or Path(file).is_file()):
            stray.insert(0, file)
        if stray:
            raise InputError(f"Unexpected {stray[0]!r}. Give a setting as --key value or key=value.")
        return options

    def _name(self, key: str) -> str:
        return super()._name(key) or canonical(key)


class _Setting(argparse.Action):
    """Keeps the text for `build_settings` to check. A later flag wins; a list's flags add up."""

    def __init__(self, option_strings: list[str], dest: str, help: str) -> None:
        super().__init__(option_strings, dest, default=argparse.SUPPRESS, help=help, metavar="")

    def __call__(self, parser: Any, namespace: Any, text: Any, flag: Any = None) -> None:
        name, text = canonical(self.dest), "--" if text == [] else text  # argparse drops a value of "--"
        check_ratio(self.dest, text)
        namespace.settings[name] = [*namespace.settings.get(name, []), text] if kind(name) is tuple else text


def settings_from_flags(arguments: Sequence[str], command: str = "train", description: str = "") -> Settings:
    options = SettingsParser(command, description).parse(arguments)
    return build_settings(options.file, **options.settings)


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return _BOOLEANS[text.lower()]
