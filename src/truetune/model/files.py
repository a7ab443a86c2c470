"""Where a model's files are: a base, and perhaps an adapter on it. No weights are read."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from truetune import storage
from truetune.config.yaml_file import read_yaml
from truetune.errors import InputError, first_line
from truetune.passed import INPUTS

_DEEPEST_IN_A_RUN = 3  # checkpoints/step-N/model


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    """The folders or Hub repositories that hold a model.

    Attributes:
        base: Where the whole model is.
        revision: The base's commit on the Hub. All its files are read from that one, even if its branch moves on.
        named_revision: The branch, tag or commit that the base was asked for by, which an adapter on it names.
        adapter: Where the adapter is, if there is one.
        adapter_revision: The adapter's commit on the Hub.
        adapter_config: The values of its adapter_config.json.
    """

    base: str
    revision: str | None = None
    named_revision: str | None = None
    adapter: str | None = None
    adapter_revision: str | None = None
    adapter_config: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """What the user calls the model: its adapter if it has one, or else its base."""
        return self.adapter or self.base

    def revision_of(self, source: str | None) -> str | None:
        """Return the commit of the base or of the adapter, whichever `source` names."""
        return {self.base: self.revision, self.adapter: self.adapter_revision}.get(source)

    def own_file(self, filename: str) -> Path | None:
        """Find a file in the folder or repository that `name` stands for."""
        return find_file(self.name, filename, self.revision_of(self.name))

    def file(self, filename: str) -> Path | None:
        """Find a file with the adapter, or else with the base."""
        found = self.own_file(filename)
        if found is None and self.adapter:
            return find_file(self.base, filename, self.revision)
        return found


def locate(name: str, revision: str | None = None, moved_base: str | None = None) -> ModelFiles:
    """Find the base and the adapter that a folder or a Hub id stands for.

    `moved_base` is where an adapter's base is now, if it is not where the adapter says.
    """
    name = storage.fetch(name, weights=False)
    _check_folder(name)
    own = _as_base(name, revision)
    file = own.own_file("adapter_config.json")
    if file is None:
        return own
    adapter_config = _read_adapter_config(file, name)
    base = locate(moved_base) if moved_base else _base_of(name, adapter_config)  # a moved adapter stands for its base
    return replace(base, adapter=name, adapter_revision=_commit_of(name, file), adapter_config=adapter_config)


def find_file(name: str, filename: str, revision: str | None) -> Path | None:
    """Find a file of a folder or a Hub repository, and download it if need be."""
    from transformers.utils import cached_file

    try:
        found = cached_file(name, filename, revision=revision)
    except Exception:  # it is absent; or loading the config meets the same error, and reports it
        return None
    return Path(found) if found else None


def _as_base(name: str, revision: str | None) -> ModelFiles:
    """Ask the Hub where a branch or tag is now. What the cache holds of that commit then needs no request."""
    config = find_file(name, "config.json", revision)
    commit = revision if config is None else _commit_of(name, config)
    return ModelFiles(base=name, revision=commit, named_revision=revision)


def _commit_of(name: str, file: Path) -> str | None:
    """The Hub's cache names a folder after each commit. A model's own folder has none."""
    if Path(name).is_dir():
        return None
    return file.parent.name


def _base_of(name: str, adapter_config: dict[str, Any]) -> ModelFiles:
    base = adapter_config.get("base_model_name_or_path")
    if not base:
        raise InputError(f"{name} is an adapter that does not name its base model in adapter_config.json.")
    base = storage.fetch(base, weights=False)
    if Path(base).is_absolute() and not Path(base).exists():
        base = _moved_with(name, base)
    return _as_base(base, adapter_config.get("revision"))


def _check_folder(name: str) -> None:
    folder = Path(name)
    if folder.is_file():
        raise InputError(
            f"model: {name} is a file.",
            settings=["model"],
            remedy="Name the model's folder, or set `from_scratch` for a config file.",
        )
    if not folder.exists():
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise InputError(f"model: the folder {name} does not exist.", settings=["model"])
        return
    if (folder / "config.json").exists() or (folder / "adapter_config.json").exists():
        return
    message = f"model: {name} holds no config.json or adapter_config.json."
    if any(folder.glob("*.gguf")):
        message += " truetune does not open a GGUF: name the run that it was exported from."
    elif (folder / "run.yaml").exists():
        message += f" Its run has not finished; resume it with: truetune train {folder / 'run.yaml'}"
    elif (folder / "sweep.json").exists():
        message += f" It is a sweep, so name one of its trials{_best_trial(folder)}."
    raise InputError(message)


def _best_trial(sweep: Path) -> str:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return f": the best is {sweep / json.loads((sweep / 'sweep.json').read_bytes())['best']}"
    return ""


def _read_adapter_config(path: Path, name: str) -> dict[str, Any]:
    try:
        values = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from None
    if values.get("layer_replication"):
        raise InputError(
            f"The adapter {name} repeats layers of its base (layer_replication), so it is another model than its "
            "base's config describes. Merge it with peft's merge_and_unload, save that, and name its folder."
        )
    if values.get("task_type") == "SEQ_CLS":  # peft lists the names of every family's score layer
        listed = values.get("modules_to_save") or ()
        values["modules_to_save"] = sorted({module for module in listed if "classifier" not in module})
    return values


def _moved_with(adapter: str, base: str) -> str:
    """Find a base that was kept with the adapter, or with its run, after their folder has moved."""
    folder = Path(adapter).absolute()
    if Path(base).parent.name == INPUTS:
        for place in (folder, *folder.parents[:_DEEPEST_IN_A_RUN]):
            kept = place / INPUTS / Path(base).name
            if kept.is_dir():
                return str(kept)
    raise InputError(_base_is_gone(adapter, base))


def _base_is_gone(adapter: str, base: str) -> str:
    run = Path(adapter, "run.yaml")
    for_good = "edit the path in its adapter_config.json"
    if run.exists():
        for_good = ", then ".join(_commands_to_relink(run, base))
    return (
        f"The base of {adapter}, {base}, does not exist. If it has moved to NEW:\n"
        f"  to export: truetune export {adapter} --model NEW --to DIR\n  for every command: {for_good}"
    )


def _commands_to_relink(run: Path, base: str) -> list[str]:
    """An adapter that continues another reaches its base through that one."""
    with suppress(InputError, KeyError, TypeError):
        started_from = read_yaml(run)["model"]
        parent = Path(started_from, "run.yaml")
        if started_from != base and parent.exists():
            return [*_commands_to_relink(parent, base), f"truetune train {run}"]
    return [f"truetune train {run} --model NEW"]
