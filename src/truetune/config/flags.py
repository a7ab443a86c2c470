"""Settings written as a command line."""

import re
import shlex
from json import dumps

from truetune.config.build import to_plain
from truetune.config.schema import Settings

FLAG = re.compile(r"--|[A-Za-z][\w-]*=")  # how a flag starts, and so a bare value may not


def to_command(settings: Settings, command: str = "train") -> str:
    """The shell command that gives these settings."""
    words = ["truetune", command]
    for name, value in to_plain(settings, only_changed=True).items():
        for entry in value if isinstance(value, list) else [value]:
            text = entry if isinstance(entry, str) else dumps(entry)
            words += [f"--{name}={text}"] if FLAG.match(text) or text == "-h" else [f"--{name}", text]
    return shlex.join(words)
