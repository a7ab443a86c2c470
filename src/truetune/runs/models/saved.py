"""The saved part of a model's spec, from a folder of any release. Nothing here imports torch."""

import json
from pathlib import Path

from truetune.config import DataSettings, RunConfig
from truetune.errors import InputError
from truetune.model.saved_spec import SPEC_FILE, SavedSpec, read_spec_file
from truetune.runs import migrations
from truetune.runs.folder import run_behind

_NAMES_OF_CODE = ("_implementation", "auto_map")  # a config's keys that can name code on the Hub


def saved_spec_in(folder: Path) -> SavedSpec:
    """Read a folder's model_spec.json. Where a run's folder has none, the run's settings say the same."""
    if (folder / SPEC_FILE).is_file():
        return read_spec_file(folder / SPEC_FILE)
    run = run_behind(folder)
    if run is None:
        return SavedSpec()
    config = run.config()
    return migrations.spec_of_run(config, shared_system_prompts(config.data))


def as_begun(config: RunConfig, earlier: RunConfig) -> RunConfig:
    """Keep a run that began without its model's quantisation or system prompt from inheriting them as it resumes."""
    for name in ("load_in_4bit", "load_in_8bit"):
        if earlier.value(name) is False:
            config = config.with_defaults(**{name: False})
    if not earlier.data.system_prompt and saved_spec_in(Path(config.model.name)).system_prompt:
        config = config.with_defaults(system_prompt="")
    return config


def shared_system_prompts(data: DataSettings) -> set[str | None]:
    """Return the different system prompts that a run's sources get. Its result has a default if there is just one."""
    given = [data.system_prompt if source.system_prompt is None else source.system_prompt for source in data.data]
    return {prompt or None for prompt in given or [data.system_prompt]}


def check_runs_no_code(saved: SavedSpec, name: str) -> None:
    """Refuse a saved change to the base's config that would download code, and run it."""
    changes = json.dumps(saved.config_changes, default=str)
    if any(key in changes for key in _NAMES_OF_CODE):
        raise InputError(
            f"{name} sets values in its base's config that can name code to run: {changes:.200}.",
            remedy="If you trust it, pass `trust_remote_code=true`.",
        )
