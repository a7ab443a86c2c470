"""Results that outlast an extension of their run, so that what was trained on them stays right.

A run's folder holds its latest result. An earlier one is in `results/step-N`, whose weights are hard links: they take
no space until the run replaces its own. An adapter names that folder as its base from the start.
"""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from truetune import console, files, urls
from truetune.errors import InputError
from truetune.model.files import ModelFiles
from truetune.model.weights import checksums, fingerprints
from truetune.notices import notice
from truetune.runs import probe
from truetune.runs.folder import RunFolder

_NOT_OF_THE_RESULT = (".*", "run.yaml", "state.json", "report.html", "*.jsonl", "*.logprobs")


def keep_before_replacing(run: RunFolder) -> None:
    """Keep the result that a run's folder holds, if it holds one, since a later one is about to take its place."""
    step = run.state().last_step
    if step is None or not run.has_result():
        return
    kept = run.kept_result(step)
    if not kept.is_dir():
        _keep(run, kept, may_copy=True)
    notice("result_kept", f"The earlier result is kept in {kept}. Remove it if nothing was trained on it.")
    for config in run.path.absolute().parent.glob("*/adapter_config.json"):  # others, or earlier releases, name the run
        with suppress(OSError, ValueError, KeyError, TypeError):
            base = Path(json.loads(config.read_bytes())["base_model_name_or_path"])
            if base.samefile(run.path) and not _trained_on_another(config.parent, kept):
                rename_base(config, str(kept.absolute()), None)


def lasting_base(model: ModelFiles, run: RunFolder | None) -> str:
    """Return a name for an adapter's base that will go on meaning these weights. `run` is the adapter's own."""
    origin = RunFolder(model.base)
    if not origin.exists():
        return model.base
    if run and _trained_on_another(run.path, origin.path):  # it was extended while the adapter trained
        return result_trained_on(model.base, run.path)
    if urls.is_copy(origin.path):  # a store has no links, so the earlier result is found once it has been kept
        return model.base
    with suppress(OSError, InputError):  # the folder may be read-only, or its file system may have no links
        step = origin.state().last_step
        if step is not None:
            kept = origin.kept_result(step)
            if not kept.is_dir():
                if files.is_outside_workspace(kept):
                    return model.base
                _keep(origin, kept, may_copy=False)
                return str(kept)
            if _same_files(origin.path, kept) or not _differs(fingerprints.of_base(model), kept):
                return str(kept)
    return model.base


def result_trained_on(base: str, adapter: Path) -> str:
    """Return `base`, unless it is a run that has been extended since `adapter` was trained on it: then that result."""
    kept_results = [kept for kept in RunFolder(base).kept_results() if (kept / "config.json").is_file()]
    if not kept_results or not _trained_on_another(adapter, Path(base)):
        return base
    return str(next((kept for kept in kept_results if not _trained_on_another(adapter, kept)), base))


def rename_base(adapter_config: Path, base: str, revision: str | None) -> None:
    """Make an adapter_config.json name its base's new place."""
    values = json.loads(adapter_config.read_bytes()) | {
        "base_model_name_or_path": urls.as_url(base),
        "revision": revision,
    }
    files.write_text(adapter_config, json.dumps(values, indent=2, sort_keys=True))
    checksums.renew_checksum(adapter_config)
    console.say(f"The adapter in {adapter_config.parent} now names {base} as its base.")


def _keep(run: RunFolder, kept: Path, may_copy: bool) -> None:
    with files.staged(kept) as partial:
        partial.mkdir()
        for entry in run.path.iterdir():
            if entry.name == "additional_chat_templates":
                shutil.copytree(entry, partial / entry.name)
            elif entry.suffix == ".safetensors":
                _link(entry, partial / entry.name, may_copy)
            elif entry.name in probe.FILES or (entry.is_file() and not any(map(entry.match, _NOT_OF_THE_RESULT))):
                shutil.copyfile(entry, partial / entry.name)


def _link(file: Path, link: Path, may_copy: bool) -> None:
    try:
        os.link(file, link)
    except OSError:
        if not may_copy:
            raise
        shutil.copyfile(file, link)


def _same_files(folder: Path, kept: Path) -> bool:
    return all((kept / file.name).exists() and file.samefile(kept / file.name) for file in folder.glob("*.safetensors"))


def _differs(fingerprint: fingerprints.Fingerprint, folder: Path) -> bool:
    return bool(fingerprints.differences(fingerprint, fingerprints.of_base(ModelFiles(base=str(folder)))))


def _trained_on_another(adapter: Path, base: Path) -> bool:
    recorded = fingerprints.read_fingerprints(adapter) or {}
    return "model" in recorded and _differs(recorded["model"], base)
