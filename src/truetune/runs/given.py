"""What a Python caller passes, as settings that name files alone, so that run.yaml and other processes can use them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from truetune.config import Settings, build_settings, defaults
from truetune.config.build import canonical
from truetune.objectives import FROZEN_SETTINGS
from truetune.runs.checkpoint_model import as_model


def read_given(
    file: str | Path | Settings | None, values: dict[str, Any], resumes: bool = False
) -> tuple[Settings, Any]:
    """The settings, and the model if it was passed as an object. `resumes`: the call trains into `output_dir`."""
    objects = {key: value for key, value in values.items() if hasattr(value, "save_pretrained")}
    loaded = {canonical(key): value for key, value in objects.items()}
    if loaded:
        from truetune.runs.models.loaded import with_folders

        values = with_folders({key: value for key, value in values.items() if key not in objects}, loaded, resumes)
    return with_paths(build_settings(file, **values)), loaded.get("model")


def with_paths(settings: Settings) -> Settings:
    """Name files alone, by absolute paths. A checkpoint is written as a model, wherever one can stand."""
    trusted = settings.trust_remote_code
    names = settings.changed("model", *FROZEN_SETTINGS, "tokenizer")
    models: dict[str, Any] = {name: as_model(getattr(settings, name), trusted) for name in names}
    models["reward_funcs"] = tuple(
        code if code.is_built_in or code.is_python else replace(code, name=as_model(code.name, trusted))
        for code in settings.reward_funcs
    )
    settings = replace(settings, **models)
    if any(source.rows is not None for source in (*settings.data, *settings.eval_data)):
        from truetune.data.preparation import with_files

        settings = with_files(settings.to_config()).flat()
    return defaults.with_absolute_paths(settings)
