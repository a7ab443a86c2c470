"""Settings written as a command line."""

import re
import shlex
from json import dumps

from truetune.config.run_config import RunConfig

FLAG = re.compile(r"--|[A-Za-z][\w-]*=")  # how a flag starts, and so a bare value may not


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
