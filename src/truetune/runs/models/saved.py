"""The saved part of a model's spec, from a folder of any release. Nothing here imports torch."""

import json
from dataclasses import replace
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
    saved = migrations.spec_of_run(config, shared_system_prompts(config.data))
    return replace(saved, prompt_formats=prompt_formats(config.data))


def as_begun(config: RunConfig, earlier: RunConfig) -> RunConfig:
    """Keep a run that began without its model's quantisation or a system prompt from getting them as it resumes."""
    for name in ("load_in_4bit", "load_in_8bit"):
        if earlier.value(name) is False:
            config = config.with_defaults(**{name: False})
    would_get_one = with_shared_system_prompt(config) != config or saved_spec_in(Path(config.model.name)).system_prompt
    if would_get_one and not earlier.data.system_prompt:
        config = config.with_defaults(system_prompt="")
    return config


def with_shared_system_prompt(config: RunConfig) -> RunConfig:
    """Make a system prompt that each source of `data` names the run's own, so that its held-out rows get it too."""
    prompts = shared_system_prompts(config.data)
    if not config.trains or len(prompts) > 1:
        return config
    return config.with_defaults(system_prompt=prompts.pop())


def prompt_formats(data: DataSettings) -> tuple[str, ...]:
    """Return the different formats that make the prompts of a run's sources."""
    formats: list[str] = []
    for own in [source.prompt_format for source in data.data] or [None]:
        chosen = data.prompt_format if own is None else own
        formats += chosen if isinstance(chosen, list) else [chosen or ""]
    return tuple(filter(None, dict.fromkeys(formats)))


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
