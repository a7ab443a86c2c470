"""Weight files, read and written a tensor at a time."""

import json
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import safe_open
from torch import Tensor

from truetune import console
from truetune.errors import InputError, RunError, first_line
from truetune.model.weights.checksums import HeaderEntry, TensorChecksums, tensor_checksum
from truetune.model.weights.lazy import LazyTensor, value_of

SHARD_BYTES = 4 * 10**9


class LoadsDifferently(RunError):
    """The files that were written do not give the model that they were written from."""


def open_tensors(files: Sequence[Path]) -> dict[str, Tensor]:
    """Return every tensor of the files, by name. No values are read."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors |= _open_safetensors(file) if file.suffix == ".safetensors" else _open_torch_file(file)
        except Exception as error:  # safetensors and pickle have errors of their own
            raise InputError(f"Cannot load {file}: {first_line(error)}") from None
    return tensors


def write_shards(
    folder: Path, tensors: Mapping[str, Tensor], share: Callable[[Iterable[str]], list[str]] = list
) -> dict[str, TensorChecksums]:
    """Write a model's tensors as one file, or as several with an index. Returns the checksums by file.

    `share` picks the files that this process writes. The index goes with the first.
    """
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    checksums = {}
    ours = {name: split.filename_to_tensors[name] for name in share(split.filename_to_tensors)}
    with console.progress("Writing tensors", sum(map(len, ours.values()))) as advance:
        for name, keys in ours.items():
            checksums[name] = write_tensors(folder / name, {key: tensors[key] for key in keys}, advance)
    if split.is_sharded and min(split.filename_to_tensors) in ours:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        text = json.dumps(index, indent=2, sort_keys=True)
        (folder / "model.safetensors.index.json").write_text(text + "\n", encoding="utf-8")
    return checksums


def write_tensors(
    file: Path, tensors: Mapping[str, Tensor], advance: console.Advance | None = None, take_checksums: bool = True
) -> TensorChecksums:
    """Write a safetensors file, computing or fetching the values one by one, in the order given.

    safetensors' own writer needs all of a file's tensors in memory.
    """
    entries: dict[str, HeaderEntry] = {}
    end = 0
    for key in sorted(tensors, key=lambda key: (-tensors[key].element_size(), key)):  # the widest first, for alignment
        tensor = tensors[key]
        offsets = [end, end + tensor.nbytes]
        entries[key] = {"dtype": _type_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": offsets}
        end += tensor.nbytes
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    checksums = {}
    with file.open("wb") as out:
        out.write(struct.pack("<Q", len(header)) + header)
        for key, tensor in tensors.items():
            value = value_of(tensor)
            assert (value.shape, value.dtype) == (tensor.shape, tensor.dtype), key
            out.seek(8 + len(header) + entries[key]["data_offsets"][0])
            flat = value.contiguous().as_strided((value.numel(),), (1,))  # a lone value may have any stride
            content = flat.view(torch.uint8).numpy().data
            out.write(content)
            if take_checksums:
                checksums[key] = tensor_checksum(entries[key], f"{zlib.crc32(content):08x}")
            if advance:
                advance()
    return checksums


def _open_safetensors(file: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    with safe_open(file, "pt") as stored:
        for key in stored.keys():  # noqa: SIM118
            view = stored.get_tensor(key)
            tensors[key] = LazyTensor(view.shape, view.dtype, partial(_read, file, key))
    return tensors


def _open_torch_file(file: Path) -> dict[str, Tensor]:
    """Map the file into memory, through torch's allow-list."""
    from transformers.modeling_utils import load_state_dict

    return load_state_dict(str(file), weights_only=True)


def _read(file: Path, key: str) -> Tensor:
    """Map the file anew for each tensor, so that its pages leave memory with the tensor."""
    with safe_open(file, "pt") as stored:
        return stored.get_tensor(key)


@cache
def _type_name(dtype: torch.dtype) -> str:
    """Ask safetensors what it calls a number type."""
    sample = safetensors.torch.save({"x": torch.empty(1, dtype=dtype)})
    return str(json.loads(sample[8 : -dtype.itemsize])["x"]["dtype"])
