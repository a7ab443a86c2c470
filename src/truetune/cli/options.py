"""Flags and help for every command, on argparse."""

import argparse
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from truetune.config.build import FLAG
from truetune.config.dialects import DIALECTS, OWN
from truetune.config.dialects.spelling import canonical, is_setting, plain_key
from truetune.config.manual import default_text, help_text
from truetune.config.run_config import FIELDS, GROUPS
from truetune.config.values import kind
from truetune.errors import InputError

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
        """Add a flag that takes a value. `details` are argparse's."""
        self._kinds[name] = str
        self.add_argument(f"--{name}", help=help, **details)

    def switch(self, name: str, help: str, default: bool | None = False) -> None:
        """Add a flag that is on or off."""
        self.option(name, help, type=_boolean, nargs="?", default=default, metavar="true|false")
        self._kinds[name] = bool

    def pairs(self, name: str, help: str) -> None:
        """Add a flag that takes all the `key=value` words that follow it."""
        self.option(name, help, action="append", default=[], metavar="KEY=VALUES ...")
        self._kinds[name] = list

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        return self.parse_args(list(self._respelled(deque(arguments))))

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[:1].upper()}{message[1:]}. See {self.prog} --help.")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise HelpShown(status)

    def _name(self, key: str) -> str | None:
        name = plain_key(key)
        return name if name in self._kinds else None

    def _is_switch(self, name: str) -> bool:
        return self._kinds.get(name) is bool

    def _respelled(self, rest: deque[str]) -> Iterator[str]:
        """Yield each flag as `--name=value`, which argparse reads alike whatever the value looks like."""
        while rest:
            word = rest.popleft()
            key, equals, value = word.removeprefix("--").partition("=")
            if word.startswith(("--no-", "--no_")) and not equals and self._is_switch(plain_key(key[3:])):
                yield f"--{self._name(key[3:])}=false"
                continue
            name = self._name(key) if FLAG.match(word) else None
            if name is None:
                yield word
            elif equals:
                yield f"--{name}={value}"
            else:
                yield from (f"--{name}={each}" for each in self._values(name, rest))

    def _values(self, name: str, rest: deque[str]) -> Iterator[str]:
        """Take the values of the flag `name` from the words that follow it."""
        if self._kinds[name] is bool:
            has_value = rest and rest[0].lower() in _BOOLEANS
            yield rest.popleft() if has_value else "true"
            return
        if not rest or rest[0].startswith("--"):
            self.error(f"--{name} needs a value")
        yield rest.popleft()
        if self._kinds[name] is tuple:
            yield from _further_entries(rest)
        while self._kinds[name] is list and rest and "=" in rest[0] and not rest[0].startswith("--"):
            yield rest.popleft()


def _further_entries(rest: deque[str]) -> Iterator[str]:
    """Take a list's entries, up to the next flag or the settings file."""
    while rest and not FLAG.match(rest[0]) and not rest[0].lower().endswith(_YAML):
        yield rest.popleft()


class SettingsParser(Parser):
    """For a command that takes a run's settings. `parse` gives `file` and `settings` beside the command's options."""

    def __init__(self, command: str, description: str, operands: str = "") -> None:
        """A command with `operands`, as its usage shows them, takes those in place of a file."""
        how = "Give a setting as --key value, --key-name value or key=value."
        if not operands:
            how += " It overrides the YAML file."
        super().__init__(command, f"{description} {how}", usage=f"%(prog)s {operands or '[RUN.yaml]'} [settings]")
        self._takes_operands = bool(operands)
        for group in GROUPS:
            section = self.add_argument_group(group.__doc__)
            for field in fields(group):
                default = default_text(field)
                text = help_text(field) + (f" Default: {default}." if default else "")
                section.add_argument(f"--{field.name}", action=_Setting, help=text.replace("`", "").replace("%", "%%"))
        self._kinds |= {name: kind(name) for name in FIELDS}
        if not operands:
            self.add_argument("file", nargs="?", help=argparse.SUPPRESS)
            self.option("config", "the YAML file: truetune's, Axolotl's, LLaMA-Factory's or TRL's", metavar="FILE")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        if {"-h", "--help"} & set(arguments):
            words = ["--help"]
        else:
            words = list(self._respelled(deque(arguments)))
        options, stray = self.parse_known_args(words, argparse.Namespace(settings={}))
        if self._takes_operands:
            options.operands = stray
            return options
        file = options.file
        if (
            file
            and file != arguments[0]
            and not (file.lower().endswith(_YAML) or "://" in file or Path(file).is_file())
        ):
            stray.insert(0, file)
        if stray:
            raise InputError(f"Unexpected {stray[0]!r}. Give a setting as --key value or key=value.")
        if file and options.config:
            raise InputError(f"Two settings files are named, {file} and {options.config}. Leave one out.")
        options.file = options.config or file
        return options

    def _name(self, key: str) -> str:
        """Any other key is taken too, so that `build_config` can translate it, or list it with every problem."""
        name = plain_key(key)
        if not name.isidentifier():
            raise InputError(f"Unexpected '--{key}'. Give a setting as --key value or key=value.")
        if name not in self._kinds:
            self._kinds[name] = kind(canonical(name)) if is_setting(name) else object
            self.add_argument(f"--{name}", action=_Setting, help=argparse.SUPPRESS)
        return name

    def _is_switch(self, name: str) -> bool:
        if is_setting(name):
            return kind(canonical(name)) is bool
        return super()._is_switch(name) or any(dialect.rule(name) for dialect in DIALECTS)

    def _values(self, name: str, rest: deque[str]) -> Iterator[str]:
        if name == "fsdp" and rest and "shard" in rest[0] and not (FLAG.match(rest[0]) or "." in rest[0]):
            yield rest.popleft()  # transformers' strategies, where truetune has a switch
            return
        if self._kinds[name] is not object:
            yield from super()._values(name, rest)
            return
        if not rest or FLAG.match(rest[0]) or (rest[0].lower().endswith(_YAML) and not name.endswith("config")):
            yield "true"  # another trainer's switch
            return
        yield rest.popleft()
        if _takes_list(name):
            yield from _further_entries(rest)


def _takes_list(name: str) -> bool:
    setting = canonical(name) if is_setting(name) else OWN.rule(name)
    return isinstance(setting, str) and is_setting(setting) and kind(setting) is tuple


class _Setting(argparse.Action):
    """Keeps the text for `build_config` to check. A later flag wins; a list's flags add up."""

    def __init__(self, option_strings: list[str], dest: str, help: str) -> None:
        super().__init__(option_strings, dest, default=argparse.SUPPRESS, help=help, metavar="")

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, text: object, flag: str | None = None
    ) -> None:
        text = "--" if text == [] else text  # argparse drops a value of "--"
        earlier = []
        for key in list(namespace.settings):
            if canonical(key) == canonical(self.dest):
                earlier = namespace.settings.pop(key)
        namespace.settings[self.dest] = [*earlier, text] if _takes_list(self.dest) else text


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return _BOOLEANS[text.lower()]
