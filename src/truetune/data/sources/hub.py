"""One split of a Hub dataset, as the files that were uploaded.

`datasets.load_dataset` would guess the types of CSV cells and lay one schema over all JSON rows, so it is not used.
"""

import hashlib
import json
import re
from typing import Any

from huggingface_hub import HfApi, constants, errors
from huggingface_hub.repocard import metadata_load

from truetune import console
from truetune.config.sources import Source
from truetune.data.sources.formats.readers import DataFile
from truetune.data.sources.listing import Listing
from truetune.data.sources.remote import HubFile, downloaded
from truetune.data.sources.slices import sliced
from truetune.data.sources.splits import files_of_split, pick_split, say_mixed_splits
from truetune.errors import InputError, first_line
from truetune.files import cache_dir, write_text

_LISTING_VERSION = 1
_GLOB = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def hub_files(repository: str, source: Source, evaluation: bool, glob: str = "") -> list[DataFile]:
    try:
        commit, names = _listing(repository, source.revision)
        card = metadata_load(HubFile(repository, commit, "README.md").download()) if "README.md" in names else None
        configs, listing = (card or {}).get("configs") or [], Listing(repository, names)
        script = f"{repository.partition('/')[2]}.py"
        if script in names and not glob and not any(config.get("data_files") for config in configs):
            raise InputError(
                f"The Hub dataset {repository} is made by a script, {script}, and scripts are not run. Try "
                f"--dataset_revision refs/convert/parquet, or name its data files: hf://datasets/{repository}/FILES."
            )
        listing.names = [name for name in listing.names if name not in ("README.md", ".gitattributes")]
        if glob:
            listing.names = [
                name for name in listing.names if _matcher(glob).fullmatch(name) or name.startswith(f"{glob}/")
            ]
            say_mixed_splits(listing.names, source, evaluation)
        listing.keep_data_files()
        if not glob:
            listing.keep(_choose(listing.names, configs, source, evaluation), "not of the chosen config and split")
        listing.keep_one_format()
        if not (chosen := listing.close()):
            raise InputError(f"The Hub dataset {repository} has no JSON, CSV, Parquet, Arrow or text file to read.")
        files = sliced([HubFile(repository, commit, name).as_data_file() for name in chosen], source)
        return files if source.streams else downloaded(files)
    except InputError:
        raise
    except errors.GatedRepoError:
        raise InputError(
            f"The Hub dataset {repository} is gated. Accept its terms, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"The Hub dataset {repository} has no revision {source.revision!r}.") from None
    except errors.RepositoryNotFoundError:
        advice = "If it is private, run `hf auth login`"
        raise InputError(f"{repository} is neither a local path nor a dataset on the Hub. {advice}.") from None
    except Exception as error:  # the client has no common base for network faults
        cause = first_line(error)
        raise InputError(f"{repository} is not a local path, and it cannot be read from the Hub: {cause}") from None


def _listing(repository: str, revision: str | None) -> tuple[str, list[str]]:
    """The commit and its files. They are remembered, so that what was downloaded works with no network."""
    key = hashlib.sha256(repr((_LISTING_VERSION, constants.ENDPOINT, repository, revision)).encode()).hexdigest()
    remembered, api = cache_dir() / "hub" / f"{key[:32]}.json", HfApi()
    try:
        info = api.dataset_info(repository, revision=revision, timeout=30)
        commit = str(info.sha)  # its `siblings` are cut short in a large repository
        names = api.list_repo_files(repository, repo_type="dataset", revision=commit)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception:
        if not remembered.is_file():
            raise
        commit, names = json.loads(remembered.read_bytes())
        console.notice(f"The Hub cannot be reached. Using {repository} as it was downloaded, at commit {commit[:8]}.")
        return commit, names
    write_text(remembered, json.dumps([commit, names]))
    return commit, names


def _choose(names: list[str], configs: list[dict[str, Any]], source: Source, evaluation: bool) -> list[str]:
    """The files of the config and split, as the dataset's card lays them out."""
    config = _pick_config(configs or [{"config_name": "default"}], source)
    if folder := str(config.get("data_dir") or "").strip("/"):
        folder += "/"
    if not (patterns := config.get("data_files")):
        return files_of_split([name for name in names if name.startswith(folder)], source, evaluation)
    if isinstance(patterns, list) and all(isinstance(entry, dict) for entry in patterns):
        patterns = {entry["split"]: entry["path"] for entry in patterns}
    splits = patterns if isinstance(patterns, dict) else {"train": patterns}
    globs = splits[pick_split(source, list(splits), evaluation)]
    matchers = [_matcher(folder + glob.removeprefix("./")) for glob in ([globs] if isinstance(globs, str) else globs)]
    return list(dict.fromkeys(name for matcher in matchers for name in names if matcher.fullmatch(name)))


def _pick_config(configs: list[dict[str, Any]], source: Source) -> dict[str, Any]:
    named = {str(config.get("config_name", "default")): config for config in configs}
    defaults = [name for name, config in named.items() if config.get("default") or name == "default" or len(named) == 1]
    if (name := source.config or next(iter(defaults), None)) in named:
        if not source.config and len(named) > 1:
            console.notice(f"{source.path} has the configs {', '.join(named):.300}. Using {name}.")
        return named[name]
    fault = f"has no config {name!r}" if name else "has several configs"
    raise InputError(f"{source.path} {fault}. Choose one with --dataset_config: {', '.join(named):.1000}.")


def _matcher(glob: str) -> re.Pattern[str]:
    pieces = re.findall(r"\*\*/|\*\*|\[[^\]]+\]|.", glob)
    return re.compile("".join(_GLOB.get(piece) or (piece if len(piece) > 1 else re.escape(piece)) for piece in pieces))
