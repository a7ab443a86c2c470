"""Where a model's files are. Those on the Hub or at a URL are downloaded first, with a progress bar."""

import io
import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from tqdm import tqdm

from truetune import console, storage
from truetune.errors import InputError, first_line, server_message

MODEL = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")
WEIGHT_PATTERNS = (
    *("*.safetensors", "*.bin", "*.index.json", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.h5", "*.msgpack", "*.ot"),
    *("*.onnx", "*.onnx_data", "*.tflite", "*.nemo"),
)


def weight_files(
    name: str, revision: str | None, choices: tuple[str, ...] = MODEL, download: bool = True
) -> list[Path]:
    """Return the files that `from_pretrained` reads the weights from: none, if none has a usual name."""
    if download:
        name = storage.fetch(name)
    candidates = (_fetch(name, choice, revision, choice, download) for choice in choices)
    first = next(filter(None, candidates), None)
    if first is None:
        return []
    if first.suffix != ".json":
        return [first]
    try:
        shards = sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot load the weights of {name}: {first.name} is damaged ({first_line(error)}).") from None
    found = []
    for number, shard in enumerate(shards, 1):
        file = _fetch(name, shard, revision, f"{shard} ({number} of {len(shards)})", download)
        if file is None:
            raise InputError(f"Cannot load the weights of {name}: {shard}, which {first.name} lists, is missing.")
        found.append(file)
    return found


def local_folder(name: str, revision: str | None, only: Sequence[str] = ("*",)) -> Path | None:
    """Return the folder itself, or the Hub cache's, with the files that are not weights in it."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    with suppress(Exception):  # with no network, what is cached serves
        left = [*WEIGHT_PATTERNS, "*/*"]
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(only), ignore_patterns=left))
    with suppress(Exception):
        return Path(hf_hub_download(name, "config.json", revision=revision, local_files_only=True)).parent
    return None


def _fetch(name: str, filename: str, revision: str | None, label: str, download: bool) -> Path | None:
    if Path(name).is_dir() or Path(name).is_absolute():
        file = Path(name, filename)
        return file if file.is_file() else None
    try:
        with ExitStack() as bars:
            bar: Any = partial(_Bar, bars, f"Downloading {label}")
            return Path(
                hf_hub_download(name, filename, revision=revision, tqdm_class=bar, local_files_only=not download)
            )
    except Exception as error:  # the client raises its own errors, those of its HTTP library, and OSError
        refused = isinstance(error, LocalEntryNotFoundError) and server_message(error)
        if isinstance(error, EntryNotFoundError) and not refused:
            return None
        raise InputError(
            f"Cannot download {filename} of {name}: {server_message(error) or first_line(error)}\n"
            "The files that are complete are kept, and the same command goes on from them."
        ) from None


class _Bar(tqdm):
    """What the Hub client takes for a tqdm bar. It drives ours, which also shows in a log."""

    def __init__(
        self, bars: ExitStack, label: str, total: int | None = None, initial: int = 0, **options: object
    ) -> None:
        super().__init__(total=total, initial=initial, file=io.StringIO(), disable=True)
        self._bytes = initial
        self._advance: console.Advance | None = None
        total_mib = (total or 0) >> 20
        # Xet makes a second bar, for the bytes on the wire, above the one for the file.
        if total_mib and options.get("position") != 0:
            console.say(f"{label}: {total_mib:,} MiB")
            self._advance = bars.enter_context(console.progress(f"{label}, MiB", total_mib, initial >> 20))

    def update(self, n: float | None = 1) -> None:
        before = self._bytes
        self._bytes += int(n or 0)
        if self._advance is not None:
            self._advance((self._bytes >> 20) - (before >> 20))
