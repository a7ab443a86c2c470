"""LLaMA-Factory's dataset_info.json, which says where each named data set is and how its columns are read."""

import json
from pathlib import Path
from typing import Any

from truetune.config.dialects.translation import Translation, by_commas, is_on
from truetune.errors import InputError, first_line

_TAGS = {
    "role_tag": ("from", "role"),
    "content_tag": ("value", "content"),
    "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant", "model", "bot"),
    "observation_tag": ("observation", "tool", "function"),
    "function_tag": ("function_call", "tool_call"),
    "system_tag": ("system",),
}
_CHAT_COLUMNS = {"messages": "conversations"}
_ALPACA_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}
_PARTS = {"response": "completion", "kto_tag": "label"}
_OPTIONAL = ("system", "history", "tools", "label")  # truetune would find these by name, and LLaMA-Factory does not


def datasets(translation: Translation) -> None:
    """Set `data` and `eval_data` to the data sets that the config names."""
    for key, setting in {"dataset": "data", "eval_dataset": "eval_data"}.items():
        names = by_commas(translation.get(key, ""))
        if not names or setting in translation.fixed:
            continue
        sources = [_source(translation, name) for name in names]
        limit = translation.given.get("max_samples")  # of each data set
        if limit:
            sources = [each | {"max_samples": min(int(limit), each.get("max_samples", int(limit)))} for each in sources]
        if setting == "data" and str(translation.given.get("mix_strategy", "concat")) != "concat":
            sources = _interleaved(translation, sources)
        if setting == "eval_data" and is_on(translation.given.get("eval_on_each_dataset")):
            translation.set(setting, dict(zip(names, sources, strict=True)))
        else:
            translation.set(setting, sources)
    if "data" in translation.fixed and translation.get("max_samples"):
        translation.set("max_samples", translation.get("max_samples"))


def _interleaved(translation: Translation, sources: list[dict[str, Any]]) -> list[dict[str, Any]]:
    shares = by_commas(translation.given.get("interleave_probs", "")) or ["1"] * len(sources)
    if len(shares) != len(sources):
        raise InputError(f"interleave_probs has {len(shares)} shares for {len(sources)} data sets.")
    translation.note("the shares are those of interleave_probs, and an epoch is as long as the data sets together")
    return [source | {"weight": share} for source, share in zip(sources, shares, strict=True)]


def _source(translation: Translation, name: str) -> dict[str, Any]:
    folder = str(translation.given.get("dataset_dir", "data"))
    if folder == "ONLINE" or Path(name).is_file():
        return {"path": name}
    file = _info_file(translation, folder)
    try:
        info = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        if isinstance(error, OSError):
            cause = error.strerror
        else:
            cause = first_line(error)
        raise InputError(f"{translation.key}: {name} is looked up in {file}, which cannot be read: {cause}.") from None
    entry = info.get(name)
    if not isinstance(entry, dict):
        translation.refuse(f"{file} does not define {name}")
    elif "hf_hub_url" not in entry and "file_name" not in entry:
        translation.refuse(f"{name} has neither file_name nor hf_hub_url in {file}. Download it first")
    else:
        return _place(translation, name, entry, file.parent) | _columns(translation, name, entry)
    return {"path": name}


def _info_file(translation: Translation, folder: str) -> Path:
    if not folder.startswith("REMOTE:"):
        return translation.find(Path(folder, "dataset_info.json"))
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(folder.removeprefix("REMOTE:"), "dataset_info.json", repo_type="dataset"))
    except Exception as error:  # the client has no common base for network errors
        raise InputError(f"dataset_dir: cannot get dataset_info.json of {folder}: {first_line(error)}") from None


def _place(translation: Translation, name: str, entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    path = entry.get("hf_hub_url") or str(folder / entry["file_name"])
    if entry.get("folder") and "hf_hub_url" in entry:
        path = f"hf://datasets/{path}/{entry['folder']}"
    if entry.get("num_samples"):
        translation.note(f"num_samples takes the first rows of {name}, and repeats none")
    split = "hf_hub_url" in entry and entry.get("split", "train")
    place = {"path": path, "config": entry.get("subset"), "split": split, "max_samples": entry.get("num_samples")}
    return {key: value for key, value in place.items() if value}


def _columns(translation: Translation, name: str, entry: dict[str, Any]) -> dict[str, Any]:
    chats = entry.get("formatting", "alpaca") != "alpaca"
    usual = _CHAT_COLUMNS if chats else _ALPACA_COLUMNS
    columns = {_PARTS.get(part, part): column for part, column in entry.get("columns", usual).items() if column}
    for tag, spelled in entry.get("tags", {}).items():
        if spelled not in _TAGS.get(tag, ()):
            translation.refuse(f"{name} has {tag} {spelled!r}, which truetune does not read. Rename it in the data")
    if {"videos", "audios"} & columns.keys():
        translation.refuse(f"{name} has video or audio, which truetune does not train on")
    if columns.get("images") == "images":
        del columns["images"]
    if translation.values.get("objective") == "pretrain":
        return {"columns": {"text": columns.get("prompt", "text")}}
    if entry.get("ranking"):
        columns.pop("completion", None)
    columns = dict.fromkeys(_OPTIONAL, "") | columns
    if chats:
        return {"columns": columns}
    asked = [columns.pop(part) for part in ("prompt", "query") if part in columns]
    if len(asked) == 1:
        return {"columns": columns | {"prompt": str(asked[0]), "input": "", "context": ""}}
    slots = [f"{{{column}}}" for column in asked]
    return {"columns": columns, "prompt_format": ["\n".join(slots), *reversed(slots)]}
