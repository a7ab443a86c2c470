"""The models that a run starts from. They may move, and may not change."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from truetune import passed, storage, urls
from truetune.config import RunConfig
from truetune.errors import InputError
from truetune.model.files import ModelFiles
from truetune.model.weights import fingerprints
from truetune.model.weights.downloads import ADAPTER, weight_files
from truetune.model.weights.fingerprints import Fingerprint
from truetune.notices import notice
from truetune.objectives import FROZEN_SETTINGS
from truetune.runs import migrations, results
from truetune.runs.folder import RunFolder
from truetune.runs.moved import find_model, with_models_found

MODEL_SETTINGS = ("model", "model_revision", *FROZEN_SETTINGS)
_MOVABLE = (*MODEL_SETTINGS, "data", "eval_data", "tokenizer", "chat_template", "columns")

# A model's role in the run, its name, and its fingerprint. An adapter's role is its setting with " adapter" after it.
_Input = tuple[str, str, Fingerprint]


def record_inputs(folder: RunFolder, config: RunConfig, model: ModelFiles) -> None:
    """Write fingerprints.json."""
    fingerprints.write_fingerprints(folder.path, {role: found for role, _, found in _inputs(config, model)})


def changed_inputs(folder: RunFolder, config: RunConfig, model: ModelFiles) -> list[str] | None:
    """Describe what differs from the models that the run started with. None if the folder cannot tell."""
    recorded = fingerprints.read_fingerprints(folder.path)
    if recorded is None:
        if not folder.state().model_fingerprint:
            return None
        same = _has_sampled_fingerprint(folder, [each for _, each in _models(config, model)])
        if same:
            return []
        return ["the weights that `model` or `ref_model` names have changed"]
    inputs = list(_inputs(config, model))
    unmatched = sorted(recorded.keys() ^ {role for role, _, _ in inputs})
    if unmatched:
        return [f"it started {'with' if unmatched[0] in recorded else 'without'} a {unmatched[0]}"]
    return [
        f"{name}: {change}" for role, name, now in inputs for change in fingerprints.differences(recorded[role], now)
    ]


def changed_start(folder: RunFolder, role: str, config: RunConfig | None = None) -> str | None:
    """Describe how the model that a setting names differs from the one that the run started with, if that is recorded.

    The setting is read from `config`, or else from the run's own.
    """
    config = config or folder.config()
    recorded = fingerprints.read_fingerprints(folder.path) or {}
    if role not in recorded:
        return None
    name = storage.fetch(config.value(role), weights=False)
    if Path(name).is_absolute() and not Path(name).exists():
        return f"{name} does not exist"
    revision = config.model.model_revision if role == "model" else None
    for part, part_name, now in _parts(role, find_model(name, revision)):
        for change in fingerprints.differences(recorded.get(part, now), now):
            return f"{part_name}: {change}"
    return None


def as_started(config: RunConfig, folder: RunFolder) -> RunConfig:
    """Name the models as this run began with them: one that has moved, and an extended run's result of that time."""
    config = with_models_found(config, folder)
    for role in ("model", *FROZEN_SETTINGS):
        name = config.value(role)
        kept_results = RunFolder(name).kept_results() if name else []
        if not kept_results or not changed_start(folder, role, config):
            continue
        for kept in kept_results:
            earlier = config.updated(**{role: str(kept)})
            if not changed_start(folder, role, earlier):
                text = f"{name} has been extended since {folder.path} began, so its earlier result is used: {kept}"
                notice("earlier_result_used", text, settings=[role])
                config = earlier
                break
    return config


def check_base(model: ModelFiles) -> None:
    """Refuse a damaged result, and an adapter on another base than its own."""
    fingerprints.check_base(model)
    run = RunFolder(str(model.adapter))
    if not model.adapter or not run.exists() or (run.path / fingerprints.FILE).exists():
        return
    config = run.config()
    named_base = model.adapter_config.get("base_model_name_or_path")
    is_of_base_alone = config.model.model == named_base and not config.value("ref_model")
    if not is_of_base_alone or not run.state().model_fingerprint:
        return
    if not _has_sampled_fingerprint(run, [replace(model, adapter=None)]):
        raise InputError(
            f"The weights of {model.base} have changed since {model.adapter} was trained on them. Put the original "
            f"back, or name a copy of it: truetune export {model.adapter} --model COPY --to DIR"
        )


def relink(folder: RunFolder, config: RunConfig, model: ModelFiles) -> None:
    """Make a finished run name the place that its models and data have moved to."""
    earlier = folder.config()
    moved = earlier.updated(**{name: config.value(name) for name in _MOVABLE})
    if moved != earlier:
        folder.write_config(moved)
    model = replace(model, base=passed.kept_in(folder.path, model.base))
    for pattern in ("adapter_config.json", "results/*/adapter_config.json", "checkpoints/*/model/adapter_config.json"):
        for file in folder.path.glob(pattern):
            named = urls.as_local(json.loads(file.read_bytes()).get("base_model_name_or_path") or "")
            if named not in (model.base, *map(str, RunFolder(model.base).kept_results())):
                results.rename_base(file, results.lasting_base(model, folder), model.named_revision)


def _models(config: RunConfig, model: ModelFiles) -> Iterator[tuple[str, ModelFiles]]:
    """Yield each model whose weights the run reads, with the setting that names it."""
    if not config.model.from_scratch:
        yield "model", model
    for role in FROZEN_SETTINGS:
        if config.value(role):
            yield role, find_model(config.value(role))


def _inputs(config: RunConfig, model: ModelFiles) -> Iterator[_Input]:
    path = Path(model.base)
    if config.model.from_scratch and path.exists():
        file = path / "config.json" if path.is_dir() else path
        yield "config", model.base, fingerprints.fingerprint(file if file.suffix == ".json" else None, [])
    for role, each in _models(config, model):
        yield from _parts(role, each)


def _parts(role: str, model: ModelFiles) -> Iterator[_Input]:
    yield role, model.base, fingerprints.of_base(model)
    if model.adapter:
        yield f"{role} adapter", model.adapter, fingerprints.of_adapter(model)


def _has_sampled_fingerprint(folder: RunFolder, models: list[ModelFiles]) -> bool:
    """Compare models with what a run kept of them before there was fingerprints.json."""
    first_files = []
    for model in models:
        if model.adapter:
            first_files += weight_files(model.adapter, model.adapter_revision, ADAPTER[:1])
        first_files += weight_files(model.base, model.revision)[:1]
    return folder.state().model_fingerprint == migrations.sampled_fingerprint(first_files)
