"""Settings from the page or its API, held to the page's folders. They are checked after every alias is resolved."""

import json
import re
import typing
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal

from truetune.config import FIELDS, RunConfig, Source, defaults
from truetune.config.code import BUILT_IN_REWARDS
from truetune.config.paths import refuse_urls, urls_in
from truetune.data.images.files import FOLDERS_VARIABLE, only_from
from truetune.data.rendering.chat_templates import BUILT_IN, is_inline
from truetune.errors import InputError
from truetune.files import WORKSPACE_VARIABLE
from truetune.objectives import FROZEN_SETTINGS
from truetune.runs.folder import RunFolder, is_checkpoint, run_behind
from truetune.runs.models.saved import saved_spec_in
from truetune.runs.moved import new_base_of, with_models_found
from truetune.web.folders import TRACKER_FOLDERS, Folders, read_json, strings

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WORD = re.compile(r"\w*")
_PATH_KEY = re.compile(r".*(path|dir|file|folder|job_name)s?")
_MOST_BASES = 8
# What the page does with each setting that can hold free text. One that is not listed here is refused.
TREATMENT = {
    "path": ("model", *FROZEN_SETTINGS, "tokenizer", "chat_template", "deepspeed", "output_dir"),
    "sources": ("data", "eval_data"),
    "part of a path": (
        "model_revision",
        "dataset_config",
        "dataset_split",
        "dataset_revision",
        "template_date",
        "device",
        "gpu",
        "run_name",
        "hub_model_id",
        "output_prefix",
        "output_file",
    ),
    "own rule": ("model_config", "processor_kwargs", "reward_funcs"),
    # Code, or an address that a visitor chooses.
    "refused": (
        "eval_tasks",
        "judge_model",
        "judge_base_url",
        "tools",
        "environment_factory",
        "agent",
        "agent_command",
        "vllm_server_base_url",
        "teacher_base_url",
    ),
    "never opened or run": (
        "columns",
        "prompt_format",
        "system_prompt",
        "chat_template_kwargs",
        "sample_prompts",
        "new_tokens",
        "special_tokens",
        "lora_target_modules",
        "modules_to_save",
        "trainable_parameters",
    ),
}


def confine(config: RunConfig, folders: Folders) -> RunConfig:
    """Return the settings with every local path absolute and `output_dir` chosen, or refuse them."""
    config.need("model", "data")
    _check_runs_no_code(config)
    for problem in urls_in(config, takes_storage=False):  # a visitor would read and write with the server's keys
        raise InputError(f"{problem.text} Use truetune train for object storage.", settings=problem.settings)
    for name in config.changed(*TREATMENT["part of a path"]):
        _check_word(folders, name, config.value(name))
    paths: dict[str, Any] = {}
    for name in TREATMENT["sources"]:
        paths[name] = tuple(_source(folders, name, source) for source in config.value(name))
    for name in config.changed(*TREATMENT["path"]):
        paths[name] = _path(folders, name, config)
    config = config.updated(**paths)
    if not config.trains:
        _check_reference_model(folders, config)
    if config.output.output_dir:
        return config
    return config.updated(output_dir=str(folders.writable("output_dir", defaults.default_output_dir(config))))


def model(folders: Folders, what: str, name: str, revision: str | None = None, depth: int = 0) -> str:
    """Return a model's folder or Hub id. What an adapter or a checkpoint is built on is held to the same folders."""
    if depth > _MOST_BASES:
        raise InputError(f"{what}: the base models go round in a circle.")
    found = _folder_or_hub_id(folders, what, name)
    if depth:
        what_base = what
    else:
        what_base = f"{what}, the base model of {folders.short(name)}"
    if is_checkpoint(Path(found)):
        _check_run_of_checkpoint(folders, what_base, Path(found), depth)
        return found
    config = _adapter_config(found, revision)
    if isinstance(config, dict) and config.get("base_model_name_or_path"):
        base = new_base_of(found) or str(config["base_model_name_or_path"])
        model(folders, what_base, base, config.get("revision"), depth + 1)
    return found


def holds_text(annotation: object) -> bool:
    """Return whether a setting of this type can be more than numbers, switches and fixed choices."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is None:
        return annotation not in (int, float, bool, NoneType, ...)
    if origin is Literal:
        return False
    if origin is Annotated:
        return holds_text(arguments[0])
    return any(holds_text(argument) for argument in arguments)


def images_inside(folders: Folders) -> AbstractContextManager[None]:
    """Hold each image's path to the folders as it is opened: rows name images, and can change after any check."""
    return only_from(folders.roots)


def job_environment(folders: Folders) -> dict[str, str]:
    """Return the variables that hold a run's own processes to the folders: for images, and for what they write."""
    return {
        FOLDERS_VARIABLE: json.dumps([str(root) for root in folders.roots]),
        WORKSPACE_VARIABLE: str(folders.workspace),
    }


def _check_runs_no_code(config: RunConfig) -> None:
    if config.model.trust_remote_code:
        raise InputError(
            "trust_remote_code cannot be turned on from the page. Use truetune train for such a model.",
            settings=["trust_remote_code"],
        )
    allowed = {name for treatment, names in TREATMENT.items() if treatment != "refused" for name in names}
    for name in config.changed(*FIELDS):
        if name not in allowed and holds_text(FIELDS[name].type):
            raise InputError(f"{name} cannot be set from the page. Use truetune train for such a run.")
    _check_model_config(config.model.model_config)
    if not all(code.is_built_in for code in config.rewards.reward_funcs):
        raise InputError(
            f"reward_funcs: the page takes the built-in rewards only: {', '.join(BUILT_IN_REWARDS)}.",
            settings=["reward_funcs"],
            remedy="Use truetune train for a function of your own.",
        )
    for keys, _ in strings(config.value("processor_kwargs")):  # a string could name a file or a class
        raise InputError(
            f"processor_kwargs: {keys[-1]} cannot be set to text from the page.", settings=["processor_kwargs"]
        )


def _check_model_config(config: object) -> None:
    """Refuse the strings that could name a file, or a Hub repository of kernels to download and run."""
    for keys, value in strings(config):
        if not _WORD.fullmatch(value) or any("_implementation" in key for key in keys):
            raise InputError(
                f"model_config: {keys[-1]} cannot be set to {value!r:.80} from the page.", settings=["model_config"]
            )


def _check_reference_model(folders: Folders, config: RunConfig) -> None:
    """Check the model that an earlier run is measured against, which evaluating that run loads too."""
    run = run_behind(config.model.name)
    if run is None:
        return
    earlier = run.config()
    for name in (earlier.value("ref_model"), earlier.model.model):
        if name:
            model(folders, "the run's reference model", name)


def _check_run_of_checkpoint(folders: Folders, what: str, checkpoint: Path, depth: int) -> None:
    """Check what is opened to make a model of a checkpoint. That model is written inside it."""
    run = RunFolder(folders.writable(what, checkpoint.parent.parent))
    config = with_models_found(run.config(), run)
    _check_model_config(config.model.model_config)
    model(folders, what, config.model.name, config.model.model_revision, depth + 1)
    if config.model.tokenizer:
        _folder_or_hub_id(folders, "tokenizer", config.model.tokenizer)
    if config.data.chat_template:
        _path(folders, "chat_template", config)
    for source in (*config.data.data, *config.data.eval_data):
        _source(folders, "the data of the checkpoint's run", source)


def _path(folders: Folders, name: str, config: RunConfig) -> str:
    value: str = config.value(name)
    if name == "output_dir":
        return str(folders.writable(name, value))
    may_be_a_family = name == "model" and config.model.from_scratch  # such as llama, which is no repository
    if name == "tokenizer" or may_be_a_family:
        found = _folder_or_hub_id(folders, name, value)
        if is_checkpoint(Path(found)):
            return model(folders, name, found)
        return found
    if name == "model":
        return model(folders, name, value, config.model.model_revision)
    if name in FROZEN_SETTINGS:
        return model(folders, name, value)
    if name == "deepspeed":
        return _deepspeed(folders, value)
    if name == "chat_template" and (value in BUILT_IN or is_inline(value)):
        return value
    return _file(folders, name, value)


def _check_word(folders: Folders, what: str, value: str | None) -> None:
    """Check a revision, a split or a run's name, each of which becomes part of a path somewhere."""
    if not value:
        return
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
    path = folders.readable(what, name)
    if not path.is_file():
        raise InputError(f"{what}: there is no file {name}.", settings=[what])
    return str(path)


def _folder_or_hub_id(folders: Folders, what: str, name: str) -> str:
    refuse_urls(**{what: name})
    path = folders.readable(what, name, TRACKER_FOLDERS)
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


def _adapter_config(name: str, revision: str | None) -> object:
    if Path(name).is_absolute():
        return read_json(Path(name) / "adapter_config.json")
    from huggingface_hub import hf_hub_download

    try:
        file = hf_hub_download(name, "adapter_config.json", revision=revision)
    except Exception:  # no adapter, or no way to reach it: loading the model reports that
        return None
    return read_json(Path(file))


def _deepspeed(folders: Folders, name: str) -> str:
    """Return DeepSpeed's config, if the folders that it names for offloading and logs are in the workspace."""
    file = _file(folders, "deepspeed", name)
    config = read_json(Path(file))
    if not isinstance(config, dict):
        raise InputError(f"deepspeed: {name} is not a JSON object.", settings=["deepspeed"])
    for keys, value in strings(config):
        if value and _PATH_KEY.fullmatch(keys[-1]):
            folders.writable(f"deepspeed, {keys[-1]}", value)
    return file
