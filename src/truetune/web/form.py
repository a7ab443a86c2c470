"""The form's values as settings, and uploads."""

import hashlib
import json
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truetune import console
from truetune.config import Settings, build_settings, to_plain
from truetune.config.schema import FIELDS
from truetune.config.values import kind
from truetune.data.rendering.chat_templates import is_inline
from truetune.errors import InputError
from truetune.web.folders import Folders

METHODS: dict[str, dict[str, Any]] = {
    "A small adapter (LoRA)": {"lora_r": 16},
    "The whole model": {},
    "An adapter, in least memory (QLoRA)": {"lora_r": 16, "load_in_4bit": True},
}
GOALS: dict[str, str | None] = {
    "What my data shows": None,
    "To score answers (a reward model)": "reward",
    "To imitate a teacher (distillation)": "distill",
    "To earn rewards (GRPO)": "grpo",
}
FOR_GOAL = {"teacher_model": "distill", "reward_funcs": "grpo"}  # each is shown, and read, with that goal only
METHOD_LABEL, GOAL_LABEL = "What to train", "What it should learn"
HELD_OUT = 0.05
IN_VIEW = ("model", "data", "num_train_epochs", "learning_rate", *FOR_GOAL)
LABELS = {
    "model": "Model",
    "data": "Data",
    "num_train_epochs": "Passes over the data",
    "learning_rate": "Learning rate",
    "teacher_model": "Teacher",
    "reward_funcs": "Rewards",
    "output_dir": "Name of this run",
    "eval_fraction": f"Hold back {HELD_OUT:.0%} to test the model on",
}
NOT_OFFERED = (
    *("trust_remote_code", "output_prefix", "output_file", "gpu", "tools", "environment_factory"),
    *("max_tool_calling_iterations", "tool_timeout", "vllm_server_base_url", "vllm_server_timeout"),
)
FOLDED = tuple(name for name in FIELDS if name not in (*IN_VIEW, *NOT_OFFERED))
ONE_A_LINE = ("data", "eval_data", "sample_prompts", "new_tokens", "reward_funcs", "trainable_parameters")
PARAGRAPHS = ("system_prompt", "prompt_format", "chat_template")  # these can have several lines
SUGGESTED_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "Qwen/Qwen2.5-0.5B-Instruct",
    "Qwen/Qwen2.5-1.5B-Instruct",
)


def to_settings(form: Mapping[str, Any]) -> Settings:
    """`form` holds settings by name, with `goal`, `method`, `hold_out` and `name`. A blank field is at its default."""
    values = {name: _typed(name, form[name]) for name in (*IN_VIEW, *FOLDED) if _is_given(name, form.get(name))}
    if "model" not in values:
        raise InputError("Choose a model.")
    if "data" not in values:
        raise InputError("Add your data: upload a file, or name one.")
    if "goal" in form:
        goal = GOALS.get(form["goal"])
        values = {name: value for name, value in values.items() if FOR_GOAL.get(name, goal) == goal}
        if missing := [name for name, wanting in FOR_GOAL.items() if wanting == goal and name not in values]:
            raise InputError(f"Fill in “{LABELS[missing[0]]}”.")
        if goal and values.get("objective", goal) != goal:
            console.notice(f"The objective is {values['objective']}: --objective wins over “{GOAL_LABEL}”.")
        values = {"objective": goal} | values
    if {"max_steps", "num_train_epochs"} <= values.keys():
        console.notice("max_steps wins over num_train_epochs.")
    if form.get("hold_out") and not {"eval_data", "eval_fraction", "split"} & values.keys():
        values["eval_fraction"] = HELD_OUT
    if name := str(form.get("name") or "").strip():
        if "output_dir" in values:
            raise InputError("The run has both a name and an output_dir. Leave one out.")
        if name.startswith(".") or "/" in name or "\\" in name:
            raise InputError("A run's name cannot start with a dot, or hold a slash.")
        values["output_dir"] = f"runs/{name}"
    return _with_method(values, None if values.get("from_scratch") else form.get("method"))


def labels(form: Mapping[str, Any]) -> dict[str, str]:
    """The controls in view, less those whose setting comes from its folded field."""
    return {name: label for name, label in LABELS.items() if name in IN_VIEW or not _is_given(name, form.get(name))}


def folded_settings(form: Mapping[str, Any]) -> list[str]:
    return [name for name in FOLDED if _is_given(name, form.get(name))]


def from_settings(settings: Settings, folders: Folders, name: str) -> dict[str, Any]:
    """The form that gives these settings, for a run called `name`."""
    if absent := settings.changed(*NOT_OFFERED):
        raise InputError(f"This run sets {absent[0]}. Edit a copy of its run.yaml, and give that to truetune train.")
    values = to_plain(settings, only_changed=True)
    values.pop("output_dir", None)
    method = max(
        (label for label, own in METHODS.items() if own.keys() <= values.keys()), key=lambda m: len(METHODS[m])
    )
    goal = next((goal for name, goal in FOR_GOAL.items() if name in values), settings.objective)
    goal = goal if goal in GOALS.values() else None
    implied = METHODS[method] | {"objective": goal, "eval_fraction": HELD_OUT}
    rest = {key: value for key, value in values.items() if key not in implied or implied[key] != value}
    return {key: _shown(key, rest.get(key), folders) for key in (*IN_VIEW, *FOLDED)} | {
        "goal": next(label for label, objective in GOALS.items() if objective == goal),
        "method": method,
        "hold_out": settings.eval_fraction == HELD_OUT,
        "num_train_epochs": settings.num_train_epochs,
        "reward_funcs": values.get("reward_funcs", []),
        "name": name,
    }


def not_carried(settings: Settings, filled: Mapping[str, Any], folders: Folders) -> list[str]:
    """The settings that the form could not take as they were, such as a sample prompt of several lines."""
    wanted, given = to_plain(settings), to_plain(to_settings(filled))
    names = (name for name in FIELDS if name not in ("output_dir", "objective"))
    return [name for name in names if folders.short(repr(wanted[name])) != folders.short(repr(given[name]))]


def choices(name: str) -> list[str]:
    """The values that a setting can take, if they are few."""
    annotation: Any = FIELDS[name].type
    if kind(name) is typing.Literal:
        options = (annotation, *typing.get_args(annotation))
        return list(typing.get_args(next(one for one in options if typing.get_origin(one) is typing.Literal)))
    return ["true", "false"] if kind(name) is bool else []


def uploaded(folders: Folders, incoming: str) -> Path:
    source = Path(incoming).resolve()
    if not source.is_relative_to(folders.private / "incoming") or not source.is_file():
        raise InputError("That file was not uploaded here.")
    return source


def keep_upload(folders: Folders, incoming: str) -> str:
    """Move an upload to uploads/. It never replaces other content, which a run may be reading."""
    source = uploaded(folders, incoming)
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


def _with_method(values: dict[str, Any], method: str | None) -> Settings:
    """A method's settings are in no field. So where another method would do, the error names that choice."""
    own = METHODS.get(str(method), {})
    if method and not own and "lora_r" in values:
        console.notice(f"An adapter is trained: lora_r wins over “{METHOD_LABEL}”.")
    try:
        return build_settings(**own | values)
    except InputError as error:
        for label, other in METHODS.items() if method else ():
            try:
                build_settings(**other | values)
            except InputError:
                continue
            raise InputError(f"{error} Or choose “{label}” under “{METHOD_LABEL}”.") from None
        raise


def _is_verbatim(name: str, text: str) -> bool:
    """Whether it is taken as it is typed, with its spaces."""
    return is_inline(text) if name == "chat_template" else name in PARAGRAPHS


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _is_given(name: str, value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], FIELDS[name].default)


def _typed(name: str, value: Any) -> Any:
    if not isinstance(value, str) or _is_verbatim(name, value):
        return value
    return [line.strip() for line in value.splitlines() if line.strip()] if name in ONE_A_LINE else value.strip()


def _shown(name: str, value: Any, folders: Folders) -> str | bool:
    """A setting's plain value, or None for its default, as its control holds it."""
    if isinstance(default := FIELDS[name].default, bool):
        return default if value is None else value
    if isinstance(value, list):
        return ("\n" if name in ONE_A_LINE else ",").join(str(_shown(name, entry, folders)) for entry in value)
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if _is_verbatim(name, text) else folders.short(text)
