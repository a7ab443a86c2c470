"""The settings described in words. `python -m truetune.config.manual` writes docs/settings.md and keywords.py."""

import typing
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from truetune.config import combinations, rules
from truetune.config.editors import keywords_module
from truetune.config.run_config import GROUPS

_PREFACE = """# Settings

<!-- Written by `python -m truetune.config.manual`. -->

Settings are flat, and the same in YAML, in Python and on the command line, which overrides the file:

```sh
truetune train run.yaml --lora_r 16 --learning-rate 1e-4 max_steps=200 --no-shuffle
```

- A list is several words (`--data a.jsonl b.jsonl`) or a repeated flag. Names and numbers may be joined by commas.
- A mapping is JSON, or `key=value,key=value`.
- Paths are relative to the folder that the command runs in. A URL is refused, except `hf://` for data.
- An unknown key is an error. One that has no effect is refused or named: see [What combines](#what-combines).
- A settings file can name code. `train` and `eval` run it if you give them that file, a run's `run.yaml` included.
  Otherwise the code that a run names is run only with `trust_remote_code`.
- A setting marked † may change when a run resumes. A change to any other is refused.

| variable | meaning |
|---|---|
| `TRUETUNE_CACHE` | Where token caches and compiled kernels live. Default: `~/.cache/truetune`. |
| `TRUETUNE_DEBUG` | Set to 1 to see tracebacks and the libraries' own messages. |
| `HF_TOKEN`, `WANDB_API_KEY` | Secrets. They are never settings, and never written. |"""

_COMBINATIONS = """## What combines

truetune reads this table before any weights load. A model's architecture and the number of workers can rule out more
layouts: see [Scaling](scaling.md)."""


def help_text(field: Field[Any]) -> str:
    """Return what a setting means, with its choices if it has some."""
    for option in (field.type, *typing.get_args(field.type)):
        if typing.get_origin(option) is typing.Literal:
            choices = ", ".join(f"`{choice}`" for choice in typing.get_args(option))
            return f"{field.metadata['help']} One of {choices}."
    return str(field.metadata["help"])


def default_text(field: Field[Any]) -> str:
    """Return a setting's default in words, or nothing if it has none."""
    if field.metadata["shown"] or field.default in (None, ()):
        return str(field.metadata["shown"])
    if isinstance(field.default, float):
        return f"{field.default:g}"
    return str(field.default).lower()


def markdown() -> str:
    """Return the text of docs/settings.md."""
    lines = [_PREFACE]
    for group in GROUPS:
        lines += ["", f"## {group.__doc__}", "", "| setting | meaning | default |", "|---|---|---|"]
        lines += map(_setting_row, fields(group))
    lines += ["", _COMBINATIONS, "", "| any of | | any of | why |", "|---|---|---|---|"]
    lines += map(_rule_row, combinations.TABLE)
    return "\n".join(lines)


def _setting_row(field: Field[Any]) -> str:
    name = f"`{field.name}`"
    if field.metadata["free"]:
        name += " †"
    meaning = help_text(field)
    if field.metadata["aliases"]:
        meaning += f" Also named {', '.join(f'`{alias}`' for alias in field.metadata['aliases'])}."
    return f"| {name} | {meaning} | {default_text(field)} |"


def _rule_row(rule: rules.Rule) -> str:
    others = _listed(rule.others)
    if rule.when:
        others += f" (with {_listed(rule.when, ' and ')})"
    if rule.unless:
        others += f" (unless {_listed(rule.unless)} is set)"
    return f"| {_listed(rule.subjects)} | {rule.relation} | {others} | {rule.why} |"


def _listed(features: rules.Features, joiner: str = ", ") -> str:
    """Settings are in backticks, and facts in plain words."""
    words = [
        feature.value if isinstance(feature, rules.Fact) else f"`{feature.replace('=', ': ')}`"
        for feature in rules.each(features)
    ]
    return joiner.join(words)


def write_generated_files() -> None:
    """Write the files that follow from the settings, in the checkout that holds this one."""
    package = Path(__file__).parent
    (package.parents[2] / "docs" / "settings.md").write_text(markdown() + "\n", encoding="utf-8")
    (package / "keywords.py").write_text(keywords_module(), encoding="utf-8")


if __name__ == "__main__":
    write_generated_files()
