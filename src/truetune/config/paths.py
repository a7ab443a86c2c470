"""Settings and arguments that name files: URLs are refused, and paths are made absolute."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from truetune.config.groups.rewards import CODE_SETTINGS
from truetune.config.run_config import FIELDS, RunConfig
from truetune.errors import InputError
from truetune.notices import Notice

BUILT_IN_TEMPLATES = ("chatml", "plain", "raw")
DATA_SETTINGS = ("data", "eval_data")
# One slash is enough, since `Path` drops the second. A scheme has two letters or more, unlike a Windows drive.
_URL = re.compile(r"\s*(\w+::)*[a-z][a-z0-9+.-]+:[/\\]", re.IGNORECASE)
_SECRETS = re.compile(r"(?<=/)[^/]*@|\?.*", re.DOTALL)  # a URL's password, or its signature
_HUB_DATA = "hf://"


def refuse_urls(**paths: str | os.PathLike[str] | None) -> None:
    """Raise `InputError` if one of these arguments, which take local paths, is a URL."""
    for name, path in paths.items():
        if path is not None and _URL.match(str(path)):
            raise InputError.from_notice(_is_a_url(name, str(path)))


def urls_in(config: RunConfig) -> list[Notice]:
    """Return a notice for each URL that stands where a local path or a Hub id belongs."""
    return [_is_a_url(name, path) for name, path in _paths(config) if _URL.match(path)]


def _is_a_url(name: str, url: str) -> Notice:
    if name in DATA_SETTINGS:
        remedy = "Download the file first, or name a Hub dataset as OWNER/NAME."
    else:
        remedy = "Copy the files to or from there yourself, or mount that storage. On the Hub, a name is OWNER/NAME."
    return Notice("url_for_path", f"{name}: {_SECRETS.sub('', url):.200} is a URL, not a path.", (name,), remedy)


def _paths(config: RunConfig) -> Iterator[tuple[str, str]]:
    """Yield each setting's name with each path or Hub id that it holds."""
    yield from _single_paths(config, "read").items()
    yield from _single_paths(config, "written").items()
    for name in DATA_SETTINGS:
        yield from ((name, source.path) for source in config.value(name) if not source.path.startswith(_HUB_DATA))
    for name in CODE_SETTINGS:
        yield from ((name, code.name) for code in config.value(name) if not code.is_built_in)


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
    return config.updated(**paths)


def _absolute(name: str, may_be_glob: bool = False) -> str:
    """Only what is there is a path. `os.path` takes any text, where `Path` fails on a long one."""
    path = os.path.expanduser(name)  # noqa: PTH111
    is_glob = may_be_glob and "://" not in name and any(mark in name for mark in "*?[")
    if name and (is_glob or any(map(os.path.exists, (path, f"{path}.idx")))):
        return os.path.abspath(path)  # noqa: PTH100 - a link keeps its name, which tells its format
    return name
