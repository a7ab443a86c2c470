"""Help texts, made from the settings themselves."""

import shutil
import textwrap
from dataclasses import fields
from typing import NamedTuple

from truetune.settings.manual import default_text, help_text
from truetune.settings.schema import GROUPS


class Command(NamedTuple):
    module: str
    usage: str
    purpose: str
    options: str = ""

    @property
    def takes_settings(self) -> bool:
        return "[settings]" in self.usage


_RUN = "[RUN.yaml] [settings]"
COMMANDS = {
    "train": Command("train", _RUN, "train; the same command again resumes"),
    "inspect": Command(
        "inspect",
        _RUN,
        "show what would be trained on; loads no weights",
        "--json prints a line of token ids for each row. --examples N shows N examples.",
    ),
    "plan": Command("plan", _RUN, "memory, steps and tokens, before any weights are downloaded"),
    "eval": Command("evaluate", _RUN, "loss, perplexity or preference accuracy of --model on --data"),
    "tokenize": Command("tokenize", "[settings]", "text to a Megatron pair at --output_prefix"),
    "chat": Command("chat", "RUN_DIR_OR_MODEL", "talk to it; --prompt TEXT answers once"),
    "export": Command("export", "RUN_DIR --to DIR", "--format merged (default) or gguf"),
    "ui": Command("ui", "", "the web page"),
    "doctor": Command("doctor", "", "check this machine's devices and fast paths"),
}


def overview() -> str:
    lines = [f"  truetune {name:<8} {command.usage:<22} {command.purpose}" for name, command in COMMANDS.items()]
    example = "  truetune train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora_r 16"
    return "\n".join(["Train causal language models.", "", "usage:", *lines, "", "For example:", example])


def command_help(name: str) -> str:
    command = COMMANDS[name]
    lines = [
        f"usage: truetune {name} {command.usage}",
        "",
        f"{command.purpose[0].upper()}{command.purpose[1:]}. {command.options}".rstrip(),
        "Give a setting as --key value, --key-name value or key=value. It overrides the YAML file.",
    ]
    width = max(min(shutil.get_terminal_size().columns, 120), 70)
    for group in GROUPS:
        lines += ["", f"{group.__doc__}:"]
        for field in fields(group):
            default = default_text(field)
            text = help_text(field) + (f" Default: {default}." if default else "")
            first = f"  --{field.name:<29}"
            lines += textwrap.wrap(text.replace("`", ""), width, initial_indent=first, subsequent_indent=" " * 33)
    return "\n".join(lines)
