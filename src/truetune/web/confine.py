"""Settings from the page or its API, held to the page's folders. They are checked after every alias is resolved."""

import json
import re
import typing
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal

from truetune.config import Settings, Source, defaults
from truetune.config.code import BUILT_IN_REWARDS
from truetune.config.schema import FIELDS
from truetune.data.images.files import FOLDERS_VARIABLE, only_from
from truetune.data.rendering.chat_templates import BUILT_IN, is_inline
from truetune.errors import InputError
from truetune.runs.folder import is_checkpoint, run_behind
from truetune.runs.models.saved import saved_spec_in
from truetune.web.folders import TRACKER_FOLDERS, Folders, read_json, strings

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WORD = re.compile(r"\w*")
_PATH_KEY = re.compile(r".*(path|dir|file|folder|job_name)s?")
_MOST_ADAPTERS = 8
# What the page does with each setting that can hold free text. One that is not listed here is refused.
TREATMENT = {
    "path": ("model", "ref_model", "teacher_model", "tokenizer", "chat_template", "deepspeed", "output_dir"),
    "sources": ("data", "eval_data"),
    "part of a path": (
        *("model_revision", "dataset_config", "dataset_split", "dataset_revision", "template_date", "device", "gpu"),
        *("run_name", "hub_model_id", "output_prefix", "output_file"),
    ),
    "own rule": ("model_config", "processor_kwargs", "reward_funcs"),
    "refused": ("tools", "environment_factory", "vllm_server_base_url"),  # code, or an address that a visitor chooses
    "never opened or run": (
        *("columns", "prompt_format", "system_prompt", "chat_template_kwargs", "sample_prompts", "new_tokens"),
        *("special_tokens", "lora_target_modules", "modules_to_save", "trainable_parameters"),
    ),
}


def confine(settings: Settings, folders: Folders) -> Settings:
    """The settings with every local path absolute and `output_dir` chosen, or an error."""
    settings.need("model", "data")
    if settings.trust_remote_code:
        raise InputError("trust_remote_code cannot be turned on from the page. Use truetune train for such a model.")
    allowed = {name for treatment, names in TREATMENT.items() if treatment != "refused" for name in names}
    for name in settings.changed(*FIELDS):
        if name not in allowed and holds_text(FIELDS[name].type):
            raise InputError(f"{name} cannot be set from the page. Use truetune train for such a run.")
    _check_model_config(settings.model_config)
    _check_rewards(settings)
    if named := next(strings(settings.processor_kwargs), None):  # a string could name a file or a class
        raise InputError(f"processor_kwargs: {named[0][-1]} cannot be set to text from the page.")
    paths: dict[str, Any] = {
        name: tuple(_source(folders, name, source) for source in getattr(settings, name))
        for name in TREATMENT["sources"]
    }
    for name in settings.changed(*TREATMENT["part of a path"]):
        _check_word(folders, name, getattr(settings, name))
    for name in settings.changed(*TREATMENT["path"]):
        paths[name] = _path(folders, name, getattr(settings, name), settings)
    settings = replace(settings, **paths)
    run = None if settings.trains else run_behind(settings.model)
    if run:  # its reference would be loaded
        earlier = run.config()
        for name in filter(None, (earlier.value("ref_model"), earlier.model.model)):
            model(folders, "the run's reference model", name)
    if settings.output_dir:
        return settings
    return replace(settings, output_dir=str(folders.writable("output_dir", defaults.default_output_dir(settings))))


def holds_text(annotation: Any) -> bool:
    """Whether a setting of this type can be more than numbers, switches and fixed choices."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None:
        return annotation not in (int, float, bool, NoneType, ...)
    return origin is not Literal and any(map(holds_text, arguments[:1] if origin is Annotated else arguments))


def images_inside(folders: Folders) -> AbstractContextManager[None]:
    """Rows name images, and can change after any check. So each path is held to the folders as it is opened."""
    return only_from(folders.roots)


def job_environment(folders: Folders) -> dict[str, str]:
    """`images_inside`, for a run's own processes."""
    return {FOLDERS_VARIABLE: json.dumps(list(map(str, folders.roots)))}


def model(folders: Folders, what: str, name: str, revision: str | None = None, depth: int = 0) -> str:
    """A model's folder or Hub id. If it is an adapter, its base model is held to the same folders."""
    found = _folder_or_hub_id(folders, what, name)
    config = _adapter_config(found, revision)
    if isinstance(config, dict) and (base := config.get("base_model_name_or_path")):
        if depth == _MOST_ADAPTERS:
            raise InputError(f"{what}: the adapters' base models go round in a circle.")
        label = what if depth else f"{what}, the base model of {folders.short(name)}"
        model(folders, label, str(base), config.get("revision"), depth + 1)
    return found


def _path(folders: Folders, name: str, value: str, settings: Settings) -> str:
    if name == "output_dir":
        return str(folders.writable(name, value))
    if name in ("model", "ref_model", "teacher_model"):
        if name == "model" and settings.from_scratch:  # a family's name, such as llama, is no repository
            return _folder_or_hub_id(folders, name, value)
        return model(folders, name, value, settings.model_revision if name == "model" else None)
    if name == "tokenizer":
        return _folder_or_hub_id(folders, name, value)
    if name == "chat_template":
        return value if value in BUILT_IN or is_inline(value) else _file(folders, name, value)
    return _deepspeed(folders, value) if name == "deepspeed" else _file(folders, name, value)


def _check_word(folders: Folders, what: str, value: str | None) -> None:
    """A revision, a split or a run's name becomes part of a path somewhere."""
    if value:
        folders.place(what, value)
        if ".." in Path(value).parts:
            raise InputError(f"{what} cannot hold `..`.")


def _source(folders: Folders, what: str, source: Source) -> Source:
    if source.rows is not None:
        raise InputError(f"{what}: the page takes a file, not rows. Upload the rows as a file, and name it.")
    for value in (source.config, source.split, source.revision):
        _check_word(folders, what, value)
    return replace(source, path=folders.data(what, source.path))


def _file(folders: Folders, what: str, name: str) -> str:
    if not (path := folders.readable(what, name)).is_file():
        raise InputError(f"{what}: there is no file {name}.")
    return str(path)


def _folder_or_hub_id(folders: Folders, what: str, name: str) -> str:
    path = folders.readable(what, name, TRACKER_FOLDERS)
    if is_checkpoint(path):  # it would be unpickled, and its run's files read
        raise InputError(f"{what}: the page takes no checkpoint. Export it first: truetune export CHECKPOINT --to DIR")
    _check_model_config(saved_spec_in(path).config_changes)
    if path.is_file():
        folders.check_beside(what, path)
    if path.exists():
        return str(path)
    if Path(name).is_absolute():
        raise InputError(f"{what}: the folder {folders.short(name)} does not exist. Was it moved?")
    if not _HUB_ID.fullmatch(name):
        raise InputError(f"{what}: {folders.short(name)} is neither a folder here nor a Hub id, as in owner/name.")
    return name


def _adapter_config(name: str, revision: str | None) -> Any:
    if Path(name).is_absolute():
        return read_json(Path(name) / "adapter_config.json")
    from huggingface_hub import hf_hub_download

    try:
        file = hf_hub_download(name, "adapter_config.json", revision=revision)
    except Exception:  # no adapter, or no way to reach it: loading the model reports that
        return None
    return read_json(Path(file))


def _deepspeed(folders: Folders, name: str) -> str:
    """DeepSpeed's config can name folders of its own, for offloading and for logs."""
    file = _file(folders, "deepspeed", name)
    if not isinstance(config := read_json(Path(file)), dict):
        raise InputError(f"deepspeed: {name} is not a JSON object.")
    for keys, value in strings(config):
        if value and _PATH_KEY.fullmatch(keys[-1]):
            folders.writable(f"deepspeed, {keys[-1]}", value)
    return file


def _check_rewards(settings: Settings) -> None:
    """The page loads no code."""
    if not all(code.is_built_in for code in settings.reward_funcs):
        raise InputError(
            f"reward_funcs: the page takes the built-in rewards only: {', '.join(BUILT_IN_REWARDS)}. "
            "Use truetune train for a function of your own."
        )


def _check_model_config(config: dict[str, Any] | None) -> None:
    """A string in a model's config can name a file, or a Hub repository of kernels to download and run."""
    for keys, value in strings(config):
        if not _WORD.fullmatch(value) or any("_implementation" in key for key in keys):
            raise InputError(f"model_config: {keys[-1]} cannot be set to {value!r:.80} from the page.")
