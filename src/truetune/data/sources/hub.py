"""One split of a Hub dataset, as the files that were uploaded: downloaded, or read in place.

`datasets.load_dataset` would guess the types of CSV cells and lay one schema over all JSON rows, so it is not used.
"""

import hashlib
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsspec.utils import glob_translate
from huggingface_hub import HfApi, HfFileSystem, constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.repocard import metadata_load

from truetune import console
from truetune.config.sources import Source
from truetune.data.sources.formats.class_labels import Features, features_in_card, labelled_columns
from truetune.data.sources.formats.readers import DataFile, Remote
from truetune.data.sources.listing import Listing
from truetune.data.sources.slices import sliced
from truetune.data.sources.splits import files_of_split, pick_split, say_mixed_splits
from truetune.data.wording import in_bytes
from truetune.errors import InputError, first_line
from truetune.files import cache_dir, write_text
from truetune.notices import notice

_LISTING_VERSION = 1
_CONNECTIONS = 8
_CARD = "README.md"
CardConfig = dict[str, Any]  # an entry of a card's `configs`


def hub_files(repository: str, source: Source, evaluation: bool, glob: str = "") -> list[DataFile]:
    """Return the files of the source's config and split, or those that `glob` matches."""
    try:
        dataset = _Dataset(repository, source.revision)
        files = sliced(dataset.choose(source, evaluation, glob), source)
        if source.streams:
            return files
        return dataset.downloaded(files)
    except InputError:
        raise
    except errors.GatedRepoError:
        text = f"The Hub dataset {repository} is gated. Accept its terms, then run `hf auth login`."
    except errors.RevisionNotFoundError:
        text = f"The Hub dataset {repository} has no revision {source.revision!r}."
    except errors.RepositoryNotFoundError:
        text = f"{repository} is neither a local path nor a dataset on the Hub. If it is private, run `hf auth login`."
    except Exception as error:  # the client has no common base for network errors
        text = f"{repository} is not a local path, and it cannot be read from the Hub: {first_line(error)}"
    raise InputError(text)


class _Dataset:
    """A repository at one commit. Its listing is remembered, so that what was downloaded works with no network."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self._repository = repository
        self._filesystem = HfFileSystem(skip_instance_cache=True)
        key = hashlib.sha256(repr((_LISTING_VERSION, constants.ENDPOINT, repository, revision)).encode()).hexdigest()
        remembered = cache_dir() / "hub" / f"{key[:32]}.json"
        try:
            self._commit = str(HfApi().dataset_info(repository, revision=revision, timeout=30).sha)
            found = self._filesystem.find(self._root, detail=True)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception:
            if not remembered.is_file():
                raise
            self._commit, names = json.loads(remembered.read_bytes())
            self._files: dict[str, dict[str, Any]] = {name: {} for name in names}
            text = f"The Hub cannot be reached. Using {repository} as it was downloaded, at commit {self._commit[:8]}."
            notice("hub_unreachable", text)
            return
        assert isinstance(found, dict)
        self._files = {path.removeprefix(f"{self._root}/"): details for path, details in found.items()}
        write_text(remembered, json.dumps([self._commit, list(self._files)]))

    @property
    def _root(self) -> str:
        return f"datasets/{self._repository}@{self._commit}"

    def choose(self, source: Source, evaluation: bool, glob: str) -> list[DataFile]:
        card = (metadata_load(self._download(_CARD)) if _CARD in self._files else None) or {}
        configs = card.get("configs") or []
        listing = Listing(self._repository, (name for name in self._files if name not in (_CARD, ".gitattributes")))
        features: Features = {}
        if glob:
            listing.names = _matching(listing.names, glob, f"{glob}/**")
            say_mixed_splits(listing.names, source, evaluation)
            listing.keep_data_files()
        else:
            self._refuse_script(configs)
            listing.keep_data_files()
            config = _pick_config(configs, source)
            listing.keep(_of_split(listing.names, config, source, evaluation), "not of the chosen config and split")
            features = _class_features(card, config)
        listing.keep_one_format()
        names = listing.close()
        if not names:
            text = f"The Hub dataset {self._repository} has no JSON, CSV, Parquet, Arrow or text file to read."
            raise InputError(text)
        return [self._data_file(name, features) for name in names]

    def downloaded(self, files: list[DataFile]) -> list[DataFile]:
        """Return the same files, all on the disk."""
        missing = [file.remote for file in files if file.remote]
        if not missing:
            return files
        self._announce(sum(remote.size or 0 for remote in missing))
        paths = {}
        pool = ThreadPoolExecutor(_CONNECTIONS)
        try:
            names = [remote.path.removeprefix(f"{self._root}/") for remote in missing]
            with console.progress(f"Downloading {self._repository}", len(missing)) as advance:
                for remote, path in zip(missing, pool.map(self._download, names), strict=True):
                    paths[remote.path] = path
                    advance(1, "files")
        finally:
            pool.shutdown(cancel_futures=True)
        return [replace(file, path=paths[file.remote.path], remote=None) if file.remote else file for file in files]

    def _refuse_script(self, configs: list[CardConfig]) -> None:
        script = f"{self._repository.partition('/')[2]}.py"
        if script in self._files and not any(config.get("data_files") for config in configs):
            raise InputError(
                f"The Hub dataset {self._repository} is made by a script, {script}, and scripts are not run.",
                remedy="Try `dataset_revision=refs/convert/parquet`, or name its files: hf://datasets/OWNER/NAME/FILES.",
            )

    def _data_file(self, name: str, features: Features) -> DataFile:
        """What is downloaded already is read from the disk."""
        details = self._files[name]
        shown = f"{self._repository}/{name}"
        file = DataFile(Path(shown), shown, version=details.get("blob_id"), features=features)
        cached = try_to_load_from_cache(self._repository, name, revision=self._commit, repo_type="dataset")
        if isinstance(cached, str):
            return replace(file, path=Path(cached))
        return replace(file, remote=Remote(self._filesystem, f"{self._root}/{name}", details.get("size")))

    def _download(self, name: str) -> Path:
        return Path(hf_hub_download(self._repository, name, repo_type="dataset", revision=self._commit))

    def _announce(self, size: int) -> None:
        """State a download's size, or refuse one that the disk has no room for."""
        cache = Path(constants.HF_HUB_CACHE).absolute()
        free = shutil.disk_usage(next(filter(Path.exists, (cache, *cache.parents)))).free
        if size > free:
            raise InputError(
                f"{self._repository} takes {in_bytes(size)}, and {cache} has {in_bytes(free)} free.",
                remedy="Read it as it trains, with `streaming=true` and `max_steps`; or take a part, with "
                "`max_samples`; or set HF_HOME to a larger disk.",
            )
        console.say(f"Downloading {in_bytes(size)} of {self._repository} to {cache}. A stream downloads nothing.")


def _pick_config(configs: list[CardConfig], source: Source) -> CardConfig:
    named = {str(config.get("config_name", "default")): config for config in configs} or {"default": {}}
    defaults = [name for name, config in named.items() if config.get("default") or name == "default" or len(named) == 1]
    name = source.config or next(iter(defaults), None)
    if name not in named:
        cause = f"has no config {name!r}" if name else "has several configs"
        text = f"{source.path} {cause}. Its configs are {', '.join(named):.1000}."
        raise InputError(text, remedy="Choose one with `dataset_config`.")
    if not source.config and len(named) > 1:
        text = f"{source.path} has the configs {', '.join(named):.300}. Using {name}."
        notice("config_chosen", text, settings=["dataset_config"])
    return named[name]


def _of_split(names: list[str], config: CardConfig, source: Source, evaluation: bool) -> list[str]:
    """Return the files of the split, as the dataset's card lays them out."""
    folder = str(config.get("data_dir") or "").strip("/")
    prefix = f"{folder}/" if folder else ""
    patterns = config.get("data_files")
    if not patterns:
        return files_of_split([name for name in names if name.startswith(prefix)], source, evaluation)
    if isinstance(patterns, dict):
        splits = patterns
    elif all(isinstance(entry, dict) for entry in patterns):
        splits = {entry["split"]: entry["path"] for entry in patterns}
    else:
        splits = {"train": patterns}
    globs = splits[pick_split(source, list(splits), evaluation)]
    globs = [globs] if isinstance(globs, str) else globs
    return _matching(names, *(prefix + glob.removeprefix("./") for glob in globs))


def _matching(names: list[str], *globs: str) -> list[str]:
    """Return the names that each glob matches, in the order of the globs."""
    found: dict[str, None] = {}
    for glob in globs:
        patterns = [re.compile(glob_translate(spelling)) for spelling in _spellings(glob)]
        found |= dict.fromkeys(name for name in names if any(pattern.match(name) for pattern in patterns))
    return list(found)


def _spellings(glob: str) -> set[str]:
    """fsspec takes `**` only as a whole part of a path. Cards also write `**.json`, which matches at any depth."""
    inside_a_part = re.compile(r"(?<=[^/])\*{2,}|\*{2,}(?=[^/])")
    return {inside_a_part.sub("*", glob), inside_a_part.sub("*/**/*", glob)}


def _class_features(card: dict[str, Any], config: CardConfig) -> Features:
    """Return the features with class names that the card gives this config."""
    described = card.get("dataset_info") or []
    for info in [described] if isinstance(described, dict) else described:
        if info.get("config_name", "default") == config.get("config_name", "default"):
            return labelled_columns(features_in_card(info.get("features") or []))
    return {}
