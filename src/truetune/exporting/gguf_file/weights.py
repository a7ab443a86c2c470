"""Tensors into a GGUF file and out of one, in llama.cpp's number types. One is in memory at a time."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from truetune import console
from truetune.errors import InputError
from truetune.exporting.gguf_file.architecture import Architecture
from truetune.exporting.gguf_file.tensors import Entry, entries_of, plain_entries, rope_factors
from truetune.model.weights.lazy import LazyTensor, lazily, value_of
from truetune.model.weights.tensor_files import LoadsDifferently
from truetune.notices import notice

Type = gguf.GGMLQuantizationType
_KEPT_EXACT = ("position_embd.weight", "ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight", "ssm_conv1d.weight")
_Q8_BLOCK = 32
_VALUES_AT_ONCE = 1 << 22


class FileTensor(NamedTuple):
    """A tensor that is yet to be written. `values` computes it, in fp32."""

    name: str
    shape: Sequence[int]
    kind: Type
    values: Callable[[], Tensor]


def write_file(file: Path, architecture: str, metadata: Mapping[str, object], tensors: Sequence[FileTensor]) -> None:
    """Write a GGUF file. A key of `metadata` is one of `GGUFWriter`'s `add_...` methods, or else has dots in it."""
    writer = gguf.GGUFWriter(file, architecture)
    try:
        for key, value in metadata.items():
            if "." in key:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
            else:
                getattr(writer, f"add_{key}")(value)
        for tensor in tensors:
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.kind)
            writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), int(np.prod(shape)), tensor.kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with console.progress("Writing tensors", len(tensors)) as advance:
            for tensor in tensors:
                writer.write_tensor_data(_quantized(tensor.name, tensor.values(), tensor.kind))
                advance()
    finally:
        writer.close()


class Weights:
    """A model's tensors as a GGUF file holds them."""

    def __init__(self, model: PreTrainedModel, architecture: Architecture) -> None:
        self.entries = list(entries_of(model, architecture))
        self._model = model
        self._architecture = architecture

    def to_write(self, dtype: str) -> list[FileTensor]:
        """Return the tensors of a file of this type."""
        tensors = [
            FileTensor(entry.name, entry.shape, _type(entry, dtype), partial(_stored, entry)) for entry in self.entries
        ]
        factors = rope_factors(self._model, self._architecture)
        if factors is not None:
            tensors.append(FileTensor("rope_freqs.weight", factors.shape, Type.F32, factors.clone))
        count = sum(tensor.kind == Type.F16 for tensor in tensors)
        if dtype == "q8_0" and count:
            text = f"{count} tensors stay F16: Q8_0 needs rows whose length is a multiple of {_Q8_BLOCK}."
            notice("gguf_stays_f16", text)
        return tensors

    def read(self, file: Path) -> dict[str, Tensor]:
        """Return the model's weights as the file has them. Those with no place in it, as a vision tower's, stay."""
        stored = tensors_in(file)
        for entry in self.entries:
            if entry.name not in stored or stored[entry.name].n_elements != entry.shape.numel():
                raise LoadsDifferently(f"{file.name} has no {entry.name} of shape {list(entry.shape)}")
        return self.replaced(self.entries, lambda entry: read_tensor(file, stored[entry.name]))

    def replaced(self, entries: Sequence[Entry], values: Callable[[Entry], Tensor]) -> dict[str, Tensor]:
        """Return the model's weights, with those of `entries` made of what `values` gives, in the file's layout."""

        def restored(parts: list[Entry]) -> Tensor:
            pieces = [part.restored(values(part)) for part in parts]
            return torch.cat(pieces, dim=1) if len(pieces) > 1 else pieces[0]

        by_weight: dict[int, list[Entry]] = defaultdict(list)
        for entry in entries:
            by_weight[id(entry.weight)].append(entry)
        found = {
            key: LazyTensor(parts[0].weight.shape, torch.float32, partial(restored, parts))
            for key, parts in by_weight.items()
        }
        return with_replacements(self._model, found)


def tensors_in(file: Path) -> dict[str, gguf.ReaderTensor]:
    """Return a file's tensors by name. No values are read."""
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def read_tensor(file: Path, tensor: gguf.ReaderTensor) -> Tensor:
    """Return a tensor's values in fp32. They are read anew, since the reader's own map would stay in memory."""
    data = np.fromfile(file, tensor.data.dtype, tensor.data.size, offset=tensor.data_offset)
    return torch.from_numpy(gguf.dequantize(data.reshape(tensor.data.shape), tensor.tensor_type))


def with_replacements(model: PreTrainedModel, by_id: Mapping[int, Tensor]) -> dict[str, Tensor]:
    """Return a model's weights by name, with others in place of those that have these `id`s."""
    return {name: by_id.get(id(value), value) for name, value in model.state_dict(keep_vars=True).items()}


def rounded_like_gguf(model: PreTrainedModel, dtype: str) -> dict[str, Tensor]:
    """Return the weights, with each matrix rounded as a converter does, for a file whose tensors we cannot name."""

    def rounded(entry: Entry, whole: Tensor) -> Tensor:
        kind = matrix_type(entry.shape, dtype)
        values = gguf.dequantize(_quantized(entry.name, entry.stored(whole), kind), kind)
        return entry.restored(torch.from_numpy(values))

    matrices = (entry for entry in plain_entries(model) if entry.weight.ndim > 1 and entry.weight.is_floating_point())
    found = {id(entry.weight): lazily(entry.weight, partial(rounded, entry)) for entry in matrices}
    return with_replacements(model, found)


def matrix_type(shape: Sequence[int], dtype: str) -> Type:
    """Return the type of a matrix in a file that truetune writes by itself."""
    if dtype == "q8_0" and shape[-1] % _Q8_BLOCK:
        return Type.F16
    return gguf.GGMLQuantizationType[dtype.upper()]


def _type(entry: Entry, dtype: str) -> Type:
    if len(entry.shape) == 1 or entry.name.endswith(_KEPT_EXACT):
        return Type.F32
    return matrix_type(entry.shape, dtype)


def _stored(entry: Entry) -> Tensor:
    return entry.stored(value_of(entry.weight))


def _quantized(name: str, values: Tensor, kind: Type) -> np.ndarray:
    pieces = []
    for rows in values.reshape(-1, values.shape[-1]).split(_VALUES_AT_ONCE // values.shape[-1] + 1):
        pieces.append(gguf.quantize(np.ascontiguousarray(rows.numpy()), kind))
        if not np.isfinite(gguf.dequantize(pieces[-1], kind)).all():
            remedy = "Try `dtype=bf16` or `format=merged`."
            raise InputError(f"{name} has values beyond the range of {kind.name}.", remedy=remedy)
    return np.concatenate(pieces).reshape(*values.shape[:-1], -1)
