"""The models that a run starts from. They may move, and may not change."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from truetune import console, files
from truetune.config import Settings
from truetune.errors import InputError
from truetune.model.files import ModelFiles, locate
from truetune.model.weights import fingerprints
from truetune.model.weights.downloads import ADAPTER, weight_files
from truetune.model.weights.fingerprints import Fingerprint
from truetune.runs.folder import RunFolder

_OTHER_MODELS = ("ref_model", "teacher_model")
MODEL_SETTINGS = ("model", "model_revision", *_OTHER_MODELS)
_PIECES = 256


def record_inputs(folder: RunFolder, settings: Settings, spec: ModelFiles) -> None:
    fingerprints.write_fingerprints(folder.path, {role: found for role, _, found in _inputs(settings, spec)})


def changed_inputs(folder: RunFolder, settings: Settings, spec: ModelFiles) -> list[str] | None:
    """What differs from the models that the run started with. None if the folder cannot tell."""
    if (recorded := fingerprints.read_fingerprints(folder.path)) is None:
        if not (sampled := folder.state().model_fingerprint):
            return None
        same = sampled == _sampled_weights([each for _, each in _sources(settings, spec)])
        return [] if same else ["the weights that `model` or `ref_model` names have changed"]
    inputs = list(_inputs(settings, spec))
    if other := sorted(recorded.keys() ^ {role for role, _, _ in inputs}):
        return [f"it started {'with' if other[0] in recorded else 'without'} a {other[0]}"]
    return [
        f"{name}: {change}" for role, name, now in inputs for change in fingerprints.differences(recorded[role], now)
    ]


def changed_start(folder: RunFolder, role: str) -> str | None:
    """How the model that a run's setting names differs from the one that it started with, if that is recorded."""
    settings, recorded = folder.settings(), fingerprints.read_fingerprints(folder.path) or {}
    if role not in recorded:
        return None
    name, revision = getattr(settings, role), settings.model_revision if role == "model" else None
    if Path(name).is_absolute() and not Path(name).exists():
        return f"{name} does not exist"
    spec = locate(name, revision)
    changes = (
        f"{each}: {change}"
        for part, each, now in _of_source(role, spec)
        for change in fingerprints.differences(recorded.get(part, now), now)
    )
    return next(changes, None)


def check_base(spec: ModelFiles) -> None:
    """Before an adapter is used. A run from before fingerprints.json kept a hash of pieces of the weights."""
    fingerprints.check_base(spec)
    run = RunFolder(str(spec.adapter))
    if not spec.adapter or not run.exists() or (run.path / fingerprints.FILE).exists():
        return
    settings, sampled = run.settings(), run.state().model_fingerprint
    of_base_alone = settings.model == spec.adapter_config.get("base_model_name_or_path") and not settings.ref_model
    if sampled and of_base_alone and sampled != _sampled_weights([replace(spec, adapter=None)]):
        raise InputError(
            f"The weights of {spec.base} have changed since {spec.adapter} was trained on them. Put the original "
            f"back, or name a copy of it: truetune export {spec.adapter} --model COPY --to DIR"
        )


def relink(folder: RunFolder, settings: Settings, spec: ModelFiles) -> None:
    """Make a finished run name the place that its models and data have moved to."""
    earlier = folder.settings()
    names = (*MODEL_SETTINGS, "data", "eval_data", "tokenizer", "chat_template", "columns")
    if (moved := replace(earlier, **{name: getattr(settings, name) for name in names})) != earlier:
        folder.write_settings(moved)
    for file in [
        *folder.path.glob("checkpoints/*/model/adapter_config.json"),
        *folder.path.glob("adapter_config.json"),
    ]:
        config = json.loads(file.read_bytes())
        if config.get("base_model_name_or_path") != spec.base:
            config |= {"base_model_name_or_path": spec.base, "revision": spec.revision}
            files.write_text(file, json.dumps(config, indent=2, sort_keys=True))
            console.say(f"The adapter in {file.parent} now names {spec.base} as its base.")


def _sources(settings: Settings, spec: ModelFiles) -> Iterator[tuple[str, ModelFiles]]:
    if not settings.from_scratch:
        yield "model", spec
    for role in _OTHER_MODELS:
        if name := getattr(settings, role):
            yield role, locate(name)


def _inputs(settings: Settings, spec: ModelFiles) -> Iterator[tuple[str, str, Fingerprint]]:
    """Each one's role, name and fingerprint."""
    if settings.from_scratch and (path := Path(spec.base)).exists():
        config = path / "config.json" if path.is_dir() else path
        yield "config", spec.base, fingerprints.fingerprint(config if config.suffix == ".json" else None, [])
    for role, each in _sources(settings, spec):
        yield from _of_source(role, each)


def _of_source(role: str, spec: ModelFiles) -> Iterator[tuple[str, str, Fingerprint]]:
    yield role, spec.base, fingerprints.of_base(spec)
    if spec.adapter:
        yield f"{role} adapter", spec.adapter, fingerprints.of_adapter(spec)


def _sampled_weights(sources: list[ModelFiles]) -> str:
    """`model_fingerprint` in a state.json of format 1."""
    digest = hashlib.sha256()
    for spec in sources:
        adapter = weight_files(spec.adapter, spec.adapter_revision, ADAPTER[:1]) if spec.adapter else []
        for file in [*adapter, *weight_files(spec.base, spec.revision)[:1]]:
            with file.open("rb") as weights:
                for piece in range(_PIECES):
                    weights.seek(file.stat().st_size * piece // _PIECES)
                    digest.update(weights.read(1024))
    return digest.hexdigest()
