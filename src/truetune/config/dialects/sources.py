"""What the dialects share about data: `load_dataset`'s arguments as sources, and chat formats that go by name."""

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
    """`entry` has the `path`, `name`, `split`, `revision` and `data_files` that `datasets.load_dataset` takes."""
    path, files, split = str(entry["path"]), entry.get("data_files") or [], str(entry.get("split") or "train")
    if isinstance(files, Mapping):
        files = files[split.partition("[")[0]]
    local = path in _BUILDERS or Path(path).exists()
    paths = [_file(path, name, local) for name in ([files] if isinstance(files, str) else files)] or [path]
    if one_split := files or Path(path).is_file():  # a file is one split, whatever it is called
        split = "train" + "".join(split.partition("[")[1:])
    # Left open, a split is `train` for training data only.
    named = split != "train" or (evaluation and not one_split and entry.get("split"))
    details = {"config": entry.get("name"), "split": named and split, "revision": entry.get("revision")}
    return [{"path": each} | {key: value for key, value in (details | more).items() if value} for each in paths]


def _file(path: str, name: str, local: bool) -> str:
    if not local:
        return f"hf://datasets/{path}/{name}"
    return str(Path(path, name)) if Path(path, name).exists() else name


def turns(user: str, assistant: str, system: str = "", opening: str = "", content: str = "message.content") -> str:
    """A chat template from each role's text around `%s`. `</s>` stands for the tokenizer's EOS."""

    def text(form: str) -> str:
        return (
            " + ".join(
                content if part == "%s" else "eos_token" if part == "</s>" else repr(part)
                for part in form.replace("%s", "\0%s\0").replace("</s>", "\0</s>\0").split("\0")
                if part
            )
            or "''"
        )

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


def named_template(t: Translation, name: str, known: Mapping[str, str]) -> None:
    if name in known:
        t.set("chat_template", known[name])
    elif "chat_template" not in t.fixed:
        t.note(f"the model's own chat template stands in for {name}. See it with truetune inspect")
