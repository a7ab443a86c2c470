"""What a caller passes, as settings that name files alone, so that run.yaml and other processes can use them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from truetune import storage
from truetune.config import RunConfig, build_config
from truetune.config.build import Base
from truetune.config.defaults import default_output_dir
from truetune.config.dialects.spelling import canonical
from truetune.config.paths import DATA_SETTINGS, copies_read, with_absolute_paths, with_copies
from truetune.errors import InputError
from truetune.notices import notice
from truetune.objectives import FROZEN_SETTINGS
from truetune.runs.checkpoint_model import as_model
from truetune.runs.folder import CHECKPOINT_MODEL, RunFolder, is_checkpoint
from truetune.runs.moved import with_models_found
from truetune.runs.reuse import run_of_file

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def read_given(
    file: Base, settings: Mapping[str, object], resumes: bool = False, weights: bool = True
) -> tuple[RunConfig, "PreTrainedModel | None"]:
    """Return the config, and the model if it was passed as an object.

    Args:
        file: A YAML file, or settings that are built.
        settings: What overrides those.
        resumes: Whether the call trains into `output_dir`.
        weights: Whether a model at a URL is fetched with its weights.
    """
    objects = {key: value for key, value in settings.items() if hasattr(value, "save_pretrained")}
    values = {key: value for key, value in settings.items() if key not in objects}
    loaded = {canonical(key): value for key, value in objects.items()}
    if loaded:
        from truetune.runs.models.loaded import with_folders

        values = with_folders(values, loaded, resumes)
    config = build_config(file, **values)
    run = run_of_file(file)
    if run:
        config = with_models_found(config, run)
    config = _with_paths(fetched(config, weights))
    if resumes:
        for _, path in copies_read(config):
            if Path(path).name == CHECKPOINT_MODEL and is_checkpoint(Path(path).parent):
                storage.publish(path)  # the new run names it, and may resume on any machine
    return config, loaded.get("model")


def fetched(config: RunConfig, weights: bool = True) -> RunConfig:
    """Name local copies in place of URLs, and bring those that are read up to date. A stream is read in place."""
    config = with_copies(config)
    for name, path in copies_read(config):
        if not (name == "data" and config.data.streaming):
            storage.fetch(path, weights or name in DATA_SETTINGS)
    return config


def _with_paths(config: RunConfig) -> RunConfig:
    """Name files alone, by absolute paths. A checkpoint is written as a model, wherever one can stand."""
    trusted = config.model.trust_remote_code
    names = config.changed("model", *FROZEN_SETTINGS, "tokenizer")
    models = {name: as_model(config.value(name), trusted) for name in names}
    judge = config.rewards.judge_model
    if judge and not config.rewards.judge_base_url and Path(judge).expanduser().exists():  # else it is only a name
        models["judge_model"] = as_model(str(Path(judge).expanduser().absolute()), trusted)
    rewards = tuple(
        code if code.is_built_in or code.is_python or code.rubric else replace(code, name=as_model(code.name, trusted))
        for code in config.rewards.reward_funcs
    )
    config = config.updated(**models, reward_funcs=rewards)
    if any(source.rows is not None for source in (*config.data.sources, *config.data.eval_data)):
        from truetune.data.preparation import with_files

        config = with_files(config)
    return with_absolute_paths(config)


def choose_output_dir(config: RunConfig, loss: str) -> Path:
    """Return `output_dir`, or the folder that these settings always get. `loss` identifies the user's own loss."""
    if config.output.output_dir:
        return Path(config.output.output_dir).expanduser()
    folder = Path(default_output_dir(config, loss))
    if folder.exists():
        return folder
    other = _same_but_for_length(config, loss, folder)
    if other:
        text = f"{other} holds this run with another length."
        notice("run_of_other_length", text, remedy=f"To go on from it, add: `output_dir={other}`")
    return folder


def _same_but_for_length(config: RunConfig, loss: str, folder: Path) -> Path | None:
    """The default folder's name follows the run's length too, so more epochs would start again."""
    for other in sorted(folder.parent.glob(f"{folder.name.rpartition('-')[0]}-*")):
        with suppress(InputError):
            earlier = RunFolder(other).config().training
            same = config.updated(max_steps=earlier.max_steps, num_train_epochs=earlier.num_train_epochs)
            if Path(default_output_dir(same, loss)) == other:
                return other
    return None
