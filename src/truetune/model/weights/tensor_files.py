"""Weight files, read and written a tensor at a time."""

import json
import struct
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from truetune import console
from truetune.errors import InputError, first_line
from truetune.model.weights.lazy import LazyTensor, value_of

SHARD_BYTES = 4 * 10**9


def open_tensors(files: Sequence[Path]) -> dict[str, Tensor]:
    """Every tensor of the files, by name. No values are read."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            if file.suffix != ".safetensors":
                from transformers.modeling_utils import load_state_dict

                tensors |= load_state_dict(str(file))  # mapped into memory, and never run
                continue
            with safe_open(file, "pt") as stored:
                for key in stored.keys():  # noqa: SIM118
                    view = stored.get_tensor(key)
                    tensors[key] = LazyTensor(view.shape, view.dtype, partial(_read, file, key))
        except Exception as error:  # safetensors and pickle have errors of their own
            raise InputError(f"Cannot load {file}: {first_line(error)}") from None
    return tensors


def write_shards(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """As `save_pretrained` lays them out. Values are computed in the order given."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][key] = tensor
        size += tensor.nbytes
    count = len(shards)
    names = [f"model-{n + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors" for n in range(count)]
    with console.progress("Writing tensors", len(tensors)) as advance:
        for name, shard in zip(names, shards, strict=True):
            _write(folder / name, shard, advance)
    if count > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {key: name for name, shard in zip(names, shards, strict=True) for key in shard},
        }
        text = json.dumps(index, indent=2, sort_keys=True)
        (folder / "model.safetensors.index.json").write_text(text + "\n", encoding="utf-8")


def read_header(file: Path) -> tuple[dict[str, Any], int]:
    """The entries of a safetensors file, and where its data starts."""
    with safe_open(file, "pt"), file.open("rb") as stored:  # the library checks it
        (size,) = struct.unpack("<Q", stored.read(8))
        header = json.loads(stored.read(size))
    header.pop("__metadata__", None)
    return header, 8 + size


def _read(file: Path, key: str) -> Tensor:
    """The file is mapped anew for each tensor, so that its pages leave memory with the tensor."""
    with safe_open(file, "pt") as stored:
        return stored.get_tensor(key)


def _write(file: Path, tensors: Mapping[str, Tensor], advance: console.Advance) -> None:
    """safetensors' own writer needs all of a file's tensors in memory."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0])):  # keeps alignment
        start, end = end, end + tensor.nbytes
        header[key] = {"dtype": _type_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as out:
        out.write(struct.pack("<Q", len(text)) + text)
        for key, tensor in tensors.items():
            value = value_of(tensor)
            assert (value.shape, value.dtype) == (tensor.shape, tensor.dtype), key
            out.seek(8 + len(text) + header[key]["data_offsets"][0])
            out.write(value.contiguous().view(-1).view(torch.uint8).numpy().data)
            advance()


@cache
def _type_name(dtype: torch.dtype) -> str:
    sample = safetensors.torch.save({"x": torch.empty(1, dtype=dtype)})
    return str(json.loads(sample[8 : -dtype.itemsize])["x"]["dtype"])
