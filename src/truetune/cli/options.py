"""Options of the commands that take no run settings, spelled as those settings are."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from truetune.errors import InputError

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Parser(argparse.ArgumentParser):
    """Takes `--key value`, `--key-name value` and `key=value`, and a switch with or without true or false."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(prog=f"truetune {command}", description=description, allow_abbrev=False)
        self._options: set[str] = set()
        self._switches: set[str] = set()

    def option(self, name: str, help: str, **details: Any) -> None:
        self._options.add(name)
        self.add_argument(f"--{name}", help=help, **details)

    def switch(self, name: str, help: str, default: bool = False) -> None:
        self._switches.add(name)
        self.option(name, help, type=_boolean, nargs="?", default=default, metavar="true|false")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        words, rest = [], list(arguments)
        while rest:
            word = rest.pop(0)
            key, equals, value = word.partition("=")
            name = re.sub("^--", "", key).replace("-", "_")
            if name in self._options and (equals or key.startswith("--")):
                if not equals and name in self._switches:
                    value = rest.pop(0) if rest and rest[0].lower() in _BOOLEANS else "true"
                elif not equals:
                    value = rest.pop(0) if rest and not rest[0].startswith("--") else self.error(f"{key} needs a value")
                word = f"--{name}={value}"
            words.append(word)
        return self.parse_args(words)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[:1].upper()}{message[1:]}. See {self.prog} --help.")


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return _BOOLEANS[text.lower()]
