"""What the dialects share about data: `load_dataset`'s arguments as sources, and chat formats that go by name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truetune.config.dialects.translation import Translation

_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
ALPACA_ALONE = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
)
ALPACA_WITH_INPUT = ALPACA_ALONE.replace("task.", "task, paired with an input that provides further context.")


def hub_sources(entry: Mapping[str, Any], evaluation: bool = False, **more: Any) -> list[dict[str, Any]]:
    """Return the sources that an entry names.

    `entry` has the `path`, `name`, `split`, `revision` and `data_files` that `datasets.load_dataset` takes.
    """
    path = str(entry["path"])
    split = str(entry.get("split") or "train")
    files = entry.get("data_files") or []
    if isinstance(files, Mapping):
        files = files[split.partition("[")[0]]
    is_local = path in _BUILDERS or Path(path).exists()
    names = [files] if isinstance(files, str) else files
    paths = [_file(path, name, is_local) for name in names] or [path]
    is_one_split = bool(files) or Path(path).is_file()
    if is_one_split:  # a file is one split, whatever it is called
        split = "train" + "".join(split.partition("[")[1:])
    details = {"config": entry.get("name"), "split": None, "revision": entry.get("revision")} | more
    # Left open, a split is `train` for training data only.
    if split != "train" or (evaluation and not is_one_split and entry.get("split")):
        details["split"] = split
    return [{"path": each} | {key: value for key, value in details.items() if value} for each in paths]


def _file(path: str, name: str, local: bool) -> str:
    if not local:
        return f"hf://datasets/{path}/{name}"
    if Path(path, name).exists():
        return str(Path(path, name))
    return name


def turns(user: str, assistant: str, system: str = "", opening: str = "", content: str = "message.content") -> str:
    """Make a chat template from each role's text around `%s`. `</s>` stands for the tokenizer's EOS."""

    def text(form: str) -> str:
        expressions = {"%s": content, "</s>": "eos_token"}
        parts = [expressions.get(part, repr(part)) for part in re.split("(%s|</s>)", form) if part]
        return " + ".join(parts) or "''"

    return (
        f"{opening}{{% for message in messages %}}{{% if message.role == 'user' %}}{{{{ {text(user)} }}}}"
        f"{{% elif message.role == 'assistant' %}}{{{{ {text(assistant)} }}}}"
        f"{{% elif message.role == 'system' %}}{{{{ {text(system)} }}}}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {assistant.partition('%s')[0]!r} }}}}{{% endif %}}"
    )


def llama3(content: str = "message.content") -> str:
    """Spelled out, since base models come without it, and later instruct models add a dated system message."""
    forms = (f"<|start_header_id|>{role}<|end_header_id|>\n\n%s<|eot_id|>" for role in ("user", "assistant", "system"))
    user, assistant, system = forms
    return turns(user, assistant, system, "{{ bos_token or '' }}", content)


def named_template(translation: Translation, name: str, known: Mapping[str, str]) -> None:
    """Set the template of that name if it is among those `known`. Otherwise say that the model's own is used."""
    if name in known:
        translation.set("chat_template", known[name])
    elif "chat_template" not in translation.fixed:
        translation.note(f"the model's own chat template stands in for {name}. See it with truetune inspect")
