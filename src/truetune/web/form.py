"""The form's values as settings, and uploads."""

import hashlib
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truetune.errors import InputError
from truetune.settings import Settings, build_settings
from truetune.settings.build import kind
from truetune.settings.schema import FIELDS
from truetune.web.folders import Folders

METHODS: dict[str, dict[str, Any]] = {
    "A small adapter (LoRA)": {"lora_r": 16},
    "The whole model": {},
    "An adapter, in least memory (QLoRA)": {"lora_r": 16, "load_in_4bit": True},
}
HELD_OUT = 0.05
IN_VIEW = ("model", "data", "num_train_epochs", "learning_rate")
NOT_OFFERED = (
    *("trust_remote_code", "output_prefix", "gpu", "tools", "environment_factory", "max_tool_calling_iterations"),
    *("tool_timeout", "vllm_server_base_url", "vllm_server_timeout"),
)
FOLDED = tuple(name for name in FIELDS if name not in (*IN_VIEW, *NOT_OFFERED))
ONE_A_LINE = ("data", "eval_data", "sample_prompts", "new_tokens", "reward_funcs")
SUGGESTED_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "Qwen/Qwen2.5-0.5B-Instruct",
    "Qwen/Qwen2.5-1.5B-Instruct",
)


def to_settings(form: Mapping[str, Any]) -> Settings:
    """`form` holds settings by name, with `method`, `hold_out` and `name`. A blank field is at its default."""
    values = {name: _typed(name, form[name]) for name in (*IN_VIEW, *FOLDED) if _is_given(name, form.get(name))}
    if "model" not in values:
        raise InputError("Choose a model.")
    if "data" not in values:
        raise InputError("Add your data: upload a file, or name one.")
    if not values.get("from_scratch"):
        values = METHODS.get(str(form.get("method")), {}) | values
    if form.get("hold_out") and not {"eval_data", "eval_fraction", "split"} & values.keys():
        values["eval_fraction"] = HELD_OUT
    if name := str(form.get("name") or "").strip():
        if "output_dir" in values:
            raise InputError("The run has both a name and an output_dir. Leave one out.")
        if name.startswith(".") or "/" in name or "\\" in name:
            raise InputError("A run's name cannot start with a dot, or hold a slash.")
        values["output_dir"] = f"runs/{name}"
    return build_settings(**values)


def choices(name: str) -> list[str]:
    """The values that a setting can take, if they are few."""
    annotation: Any = FIELDS[name].type
    if kind(name) is typing.Literal:
        options = (annotation, *typing.get_args(annotation))
        return list(typing.get_args(next(one for one in options if typing.get_origin(one) is typing.Literal)))
    return ["true", "false"] if kind(name) is bool else []


def keep_upload(folders: Folders, incoming: str) -> str:
    """Move an upload to uploads/. It never replaces other content, which a run may be reading."""
    source = Path(incoming).resolve()
    if not source.is_relative_to(folders.private / "incoming") or not source.is_file():
        raise InputError("That file was not uploaded here.")
    name = source.name.lstrip(".") or "data"
    target = folders.writable("upload", f"uploads/{name}")
    if target.exists() and (not target.is_file() or _digest(target) != _digest(source)):
        target = folders.writable("upload", f"uploads/{_digest(source)[:8]}/{name}")
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
    return folders.short(target)


def local_models(folders: Folders) -> list[str]:
    places = [
        place
        for root in folders.roots
        for pattern in ("", "[!.]*/", "[!.]*/[!.]*/")
        for name in ("config.json", "adapter_config.json")
        for file in root.glob(pattern + name)
        if (place := file.parent) and os.path.realpath(place) == str(place)
    ]
    return sorted({folders.short(place) for place in places})


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _is_given(name: str, value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, FIELDS[name].default)


def _typed(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [line.strip() for line in value.splitlines() if line.strip()] if name in ONE_A_LINE else value.strip()
