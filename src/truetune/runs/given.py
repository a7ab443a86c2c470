"""What a caller passes, as settings that name files alone, so that run.yaml and other processes can use them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from truetune.config import RunConfig, build_config
from truetune.config.build import Base
from truetune.config.defaults import default_output_dir
from truetune.config.dialects.spelling import canonical
from truetune.config.paths import with_absolute_paths
from truetune.errors import InputError
from truetune.notices import notice
from truetune.objectives import FROZEN_SETTINGS
from truetune.runs.checkpoint_model import as_model
from truetune.runs.folder import RunFolder

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def read_given(
    file: Base, settings: Mapping[str, object], resumes: bool = False
) -> tuple[RunConfig, "PreTrainedModel | None"]:
    """Return the config, and the model if it was passed as an object. `resumes`: the call trains into `output_dir`."""
    objects = {key: value for key, value in settings.items() if hasattr(value, "save_pretrained")}
    values = {key: value for key, value in settings.items() if key not in objects}
    loaded = {canonical(key): value for key, value in objects.items()}
    if loaded:
        from truetune.runs.models.loaded import with_folders

        values = with_folders(values, loaded, resumes)
    return _with_paths(build_config(file, **values)), loaded.get("model")


def _with_paths(config: RunConfig) -> RunConfig:
    """Name files alone, by absolute paths. A checkpoint is written as a model, wherever one can stand."""
    trusted = config.model.trust_remote_code
    names = config.changed("model", *FROZEN_SETTINGS, "tokenizer")
    models = {name: as_model(config.value(name), trusted) for name in names}
    rewards = tuple(
        code if code.is_built_in or code.is_python else replace(code, name=as_model(code.name, trusted))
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
    other = None if folder.exists() else _same_but_for_length(config, loss, folder)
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
