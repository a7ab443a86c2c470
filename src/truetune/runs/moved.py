"""Finding a model that a run or an adapter started from, after a folder was renamed or moved. No weights are read.

It is looked for near its old place and near whatever names it, and is known by the fingerprint that was recorded.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from safetensors import SafetensorError

from truetune import urls
from truetune.config import RunConfig
from truetune.errors import InputError
from truetune.model.files import ModelFiles, locate
from truetune.model.weights import checksums, fingerprints
from truetune.model.weights.fingerprints import Fingerprint
from truetune.notices import notice
from truetune.objectives import FROZEN_SETTINGS
from truetune.runs.folder import RunFolder, run_behind

_RUNS = ("*", "*/*")  # in a folder of runs, or in one of its subfolders
_MODELS = ("", "results/*/", "checkpoints/*/model/")  # of a run
_DEEPEST = 4  # a model's place below its folder of runs


def find_model(name: str, revision: str | None = None, moved_base: str | None = None) -> ModelFiles:
    """Do as `locate`, and follow an adapter's base to where it is now."""
    return locate(name, revision, moved_base or new_base_of(name))


def new_base_of(adapter: str) -> str | None:
    """Return where an adapter's base is, if it is gone from the place that the adapter names and can be found."""
    try:
        named = json.loads(Path(adapter, "adapter_config.json").read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError):  # no adapter, or one that `locate` refuses
        return None
    if not _is_gone(named):
        return None
    recorded = fingerprints.read_fingerprints(Path(adapter)) or {}
    run = run_behind(adapter)
    found = _find(Path(named), recorded.get("model"), run.path if run else Path(adapter))
    if found:
        mend = "edit its adapter_config.json"
        if run:
            mend = f"truetune train {run.path / 'run.yaml'}"
        text = f"The base of {adapter} has moved to {found}. For peft and other programs to find it: {mend}"
        notice("base_moved", text)
    return found


def with_models_found(config: RunConfig, run: RunFolder) -> RunConfig:
    """Where a model that this run started from is gone from the place that the settings name, name its new one."""
    for setting in ("model", *FROZEN_SETTINGS):
        named = config.value(setting)
        if not _is_gone(named):
            continue
        recorded = fingerprints.read_fingerprints(run.path) or {}
        found = _find(Path(named), recorded.get(f"{setting} adapter") or recorded.get(setting), run.path)
        if found:
            notice("model_moved", f"{named} has moved to {found}.", settings=[setting])
            config = config.updated(**{setting: found})
    return config


def _is_gone(name: object) -> bool:
    return isinstance(name, str) and Path(name).is_absolute() and not urls.is_copy(name) and not Path(name).exists()


def _find(old: Path, recorded: Fingerprint | None, home: Path) -> str | None:
    """`home` is the folder that names `old`. Of several that hold the model, the one with the most alike path wins."""
    if recorded is None:
        return None
    home = home.absolute()
    places = dict.fromkeys([*_with_the_same_ending(old, home), *_results_near(old, home)])
    for place in sorted(places, key=lambda place: -_shared_ending(place, old)):
        with suppress(InputError, OSError, ValueError, SafetensorError):  # a damaged folder, or another person's
            if _holds(place, recorded):
                return str(place)
    return None


def _with_the_same_ending(old: Path, home: Path) -> Iterator[Path]:
    """Yield the places that a model has if it moved together with `home`."""
    for parent in home.parents:
        for start in range(1, len(old.parts)):
            yield parent.joinpath(*old.parts[start:])


def _results_near(old: Path, home: Path) -> Iterator[Path]:
    still_there = [parent for parent in old.parents[:_DEEPEST] if parent.is_dir()]
    for root in dict.fromkeys([home.parent, *still_there[:1]]):
        for pattern in (f"{run}/{model}{checksums.FILE}" for run in _RUNS for model in _MODELS):
            yield from sorted(file.parent for file in root.glob(pattern))


def _shared_ending(first: Path, second: Path) -> int:
    parts = zip(reversed(first.parts), reversed(second.parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], parts)))


def _holds(place: Path, recorded: Fingerprint) -> bool:
    """A model from elsewhere has no checksums. Its config decides here, and its weights are compared as they load."""
    configs = [file for file in (place / "adapter_config.json", place / "config.json") if file.is_file()]
    if not configs or fingerprints.fingerprint(configs[0], [])["config"] != recorded["config"]:
        return False
    return not checksums.saved_with_others(place, recorded["tensors"])
