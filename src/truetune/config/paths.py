"""Settings and arguments that name files: which may be URLs, and paths made absolute."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from truetune import storage, urls
from truetune.config.code import with_absolute_scripts
from truetune.config.groups.rewards import CODE_SETTINGS
from truetune.config.run_config import FIELDS, RunConfig
from truetune.errors import InputError
from truetune.notices import Notice

BUILT_IN_TEMPLATES = ("chatml", "plain", "raw")
DATA_SETTINGS = ("data", "eval_data")
_HUB_DATA = "hf://"
_LOCAL_ONLY = ("output_file", "output_prefix", *CODE_SETTINGS)


def refuse_urls(**paths: str | os.PathLike[str] | None) -> None:
    """Raise `InputError` if one of these arguments, which take local paths, is a URL."""
    for name, path in paths.items():
        if path is not None and urls.looks_like_url(path):
            raise InputError.from_notice(_is_a_url(name, str(path)))


def refuse_other_urls(**paths: str | os.PathLike[str] | None) -> None:
    """Raise `InputError` if one of these arguments is a URL, and not one of object storage."""
    for name, path in paths.items():
        if path is not None and urls.looks_like_url(path) and urls.why_not_storage(path):
            raise InputError.from_notice(_is_a_url(name, str(path)))


def settings_file(name: str | Path) -> str | Path:
    """Fetch a settings file that is named by a URL. A run's URL stands for its run.yaml."""
    refuse_other_urls(config=name)
    if not urls.looks_like_url(name):
        return name
    path = Path(urls.as_local(name))
    if path.suffix not in (".yaml", ".yml", ".json") and Path(storage.fetch(path / "run.yaml", False)).is_file():
        return path / "run.yaml"
    return storage.fetch(path, weights=False)


def urls_in(config: RunConfig, takes_storage: bool = True) -> list[Notice]:
    """Return a notice for each URL that its setting does not take."""
    found = []
    for name, path in _paths(config):
        if urls.looks_like_url(path) and (not takes_storage or name in _LOCAL_ONLY or urls.why_not_storage(path)):
            found.append(_is_a_url(name, path))
    return found


def with_copies(config: RunConfig) -> RunConfig:
    """Name the local copy in place of each storage URL. Nothing is fetched."""
    return _with_each_path(config, urls.as_local)


def with_urls(config: RunConfig) -> RunConfig:
    """Name the URL in place of each local copy, so that the settings hold on any machine."""
    return _with_each_path(config, urls.as_url)


def copies_read(config: RunConfig) -> list[tuple[str, str]]:
    """Return each local copy that the settings read, with its setting's name."""
    return [(name, path) for name, path in _paths(config) if name != "output_dir" and urls.is_copy(path)]


def _with_each_path(config: RunConfig, change: Callable[[str], str]) -> RunConfig:
    single = _single_paths(config, "read") | _single_paths(config, "written")
    paths: dict[str, Any] = {name: change(path) for name, path in single.items()}
    for name in DATA_SETTINGS:
        paths[name] = tuple(replace(source, path=change(source.path)) for source in config.value(name))
    return config.updated(**paths)


def _is_a_url(name: str, url: str) -> Notice:
    if name in DATA_SETTINGS:
        remedy = "Download the file first, or name a Hub dataset as OWNER/NAME."
    else:
        remedy = "Copy the files to or from there yourself, or mount that storage. On the Hub, a name is OWNER/NAME."
    problem = urls.why_not_storage(url) or "is a URL, not a path"
    if urls.without_secrets(url) != url:
        remedy = ""
    return Notice("url_for_path", f"{name}: {urls.without_secrets(url):.200} {problem}.", (name,), remedy)


def _paths(config: RunConfig) -> Iterator[tuple[str, str]]:
    """Yield each setting's name with each path or Hub id that it holds."""
    yield from _single_paths(config, "read").items()
    yield from _single_paths(config, "written").items()
    for name in DATA_SETTINGS:
        yield from ((name, source.path) for source in config.value(name) if not source.path.startswith(_HUB_DATA))
    for name in CODE_SETTINGS:
        yield from ((name, code.rubric or code.name) for code in config.value(name) if not code.is_built_in)


def _single_paths(config: RunConfig, kind: str) -> dict[str, str]:
    names = [name for name, field in FIELDS.items() if field.metadata["path"] == kind]
    paths = {name: config.value(name) for name in config.changed(*names)}
    if _is_template(paths.get("chat_template", "")):
        del paths["chat_template"]
    return paths


def _is_template(value: str) -> bool:
    return value in BUILT_IN_TEMPLATES or "{{" in value or "{%" in value


def with_absolute_paths(config: RunConfig) -> RunConfig:
    """Make the inputs' paths absolute, so that run.yaml and an adapter work from any folder. Hub ids stay."""
    paths: dict[str, Any] = {name: _absolute(path) for name, path in _single_paths(config, "read").items()}
    for name in DATA_SETTINGS:
        sources = config.value(name)
        paths[name] = tuple(replace(source, path=_absolute(source.path, may_be_glob=True)) for source in sources)
    for name in CODE_SETTINGS:
        paths[name] = tuple(code.with_absolute_path() for code in config.value(name))
    paths["eval_tasks"] = tuple(
        _absolute(task) if is_task_file(task) else task for task in config.evaluation.eval_tasks
    )
    if config.rewards.agent_command:
        paths["agent_command"] = with_absolute_scripts(config.rewards.agent_command)
    return config.updated(**paths)


def is_task_file(name: str) -> bool:
    """Return whether one of `eval_tasks` is a file, and not the name of a task."""
    return name.lower().endswith((".yaml", ".yml"))


def _absolute(name: str, may_be_glob: bool = False) -> str:
    """Only what is there is a path. `os.path` takes any text, where `Path` fails on a long one."""
    path = os.path.expanduser(name)  # noqa: PTH111
    is_glob = may_be_glob and "://" not in name and any(mark in name for mark in "*?[")
    if name and (is_glob or any(map(os.path.exists, (path, f"{path}.idx")))):
        return os.path.abspath(path)  # noqa: PTH100 - a link keeps its name, which tells its format
    return name
