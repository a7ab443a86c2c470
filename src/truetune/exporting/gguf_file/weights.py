"""A model's tensors under llama.cpp's names, in its order and number types. One is in memory at a time."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from truetune import console
from truetune.errors import InputError
from truetune.exporting.gguf_file.architecture import Architecture
from truetune.model.weights.lazy import LazyTensor, lazily, value_of
from truetune.model.weights.tensor_files import LoadsDifferently
from truetune.notices import notice

Type = gguf.GGMLQuantizationType
_KEPT_EXACT = ("position_embd.weight", "ffn_gate_inp.weight")
_ALWAYS_TIED = ("gemma", "gemma2")
_Q8_BLOCK = 32
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class _Entry:
    """A tensor of the file."""

    name: str
    weight: Tensor
    transposed: bool  # the file has a row for each output, and GPT-2 a column
    half: int | None = None  # of the experts' fused gate and up weights

    def part(self, whole: Tensor) -> Tensor:
        """Return the file's tensor, given the values of the model's weight."""
        if self.transposed:
            return whole.T
        if self.half is None:
            return whole
        return whole.chunk(2, dim=1)[self.half]

    @property
    def shape(self) -> torch.Size:
        return self.part(torch.empty(self.weight.shape, device="meta")).shape


class Weights:
    """A model's tensors as a GGUF file of `dtype` holds them."""

    def __init__(self, model: PreTrainedModel, architecture: Architecture, dtype: str) -> None:
        self._model = model
        self._architecture = architecture
        self._dtype = dtype
        self._entries = list(_entries(model, architecture))
        self._factors = _rope_factors(model, architecture)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        """Give the writer each tensor's name, shape and type, which come before any values."""
        for entry in self._entries:
            kind = self._type(entry)
            shape = gguf.quant_shape_to_byte_shape(entry.shape, kind)
            writer.add_tensor_info(entry.name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
        if self._factors is not None:
            writer.add_tensor_info("rope_freqs.weight", self._factors.shape, self._factors.dtype, self._factors.nbytes)
        count = sum(self._type(entry) == Type.F16 for entry in self._entries)
        if self._dtype == "q8_0" and count:
            text = f"{count} tensors stay F16: Q8_0 needs rows whose length is a multiple of {_Q8_BLOCK}."
            notice("gguf_stays_f16", text)

    def write(self, writer: gguf.GGUFWriter) -> None:
        with console.progress("Writing tensors", len(self._entries)) as advance:
            for entry in self._entries:
                scale, offset, order = self._changes(entry)
                values = entry.part(value_of(entry.weight)).float()
                if (scale, offset) != (1, 0):
                    values = values * scale + offset
                if order is not None:
                    values = values[order]
                writer.write_tensor_data(_quantized(entry.name, values, self._type(entry)))
                advance()
        if self._factors is not None:
            writer.write_tensor_data(self._factors)

    def read(self, file: Path) -> dict[str, Tensor]:
        """Return the model's weights as the file has them. Those with no place in it, as a vision tower's, stay."""
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
        parts: dict[int, list[_Entry]] = defaultdict(list)
        for entry in self._entries:
            if entry.name not in stored or stored[entry.name].n_elements != entry.shape.numel():
                raise LoadsDifferently(f"{file.name} has no {entry.name} of shape {list(entry.shape)}")
            parts[id(entry.weight)].append(entry)
        found = {
            key: LazyTensor(entries[0].weight.shape, torch.float32, partial(self._restored, file, stored, entries))
            for key, entries in parts.items()
        }
        return {name: found.get(id(value), value) for name, value in self._model.state_dict(keep_vars=True).items()}

    def _restored(self, file: Path, stored: dict[str, gguf.ReaderTensor], entries: list[_Entry]) -> Tensor:
        parts = []
        for entry in entries:
            scale, offset, order = self._changes(entry)
            values = read_tensor(file, stored[entry.name])
            if order is not None:
                values = values[order.argsort()]
            parts.append(values.sub_(offset).div_(scale))
        if len(parts) > 1:
            return torch.cat(parts, dim=1)
        return entries[0].part(parts[0]).contiguous()

    def _type(self, entry: _Entry) -> Type:
        exact = len(entry.shape) == 1 or entry.name.endswith(_KEPT_EXACT)
        if exact:
            return Type.F32
        return _matrix_type(entry.shape, self._dtype)

    def _changes(self, entry: _Entry) -> tuple[float, float, Tensor | None]:
        """The file's values are the model's times a scale, plus an offset, with the rows in this order."""
        family = self._architecture.name
        name = entry.name
        scale = _scale(name, self._architecture)
        offset = scale if family.startswith("gemma") and name.endswith("norm.weight") else 0  # it multiplies by 1 + w
        if family != "llama" or not (".attn_q." in name or ".attn_k." in name):
            return scale, offset, None
        # transformers rotates row i of a head with row i + half; llama.cpp's Llama rotates neighbours.
        rows = torch.arange(entry.shape[0]).view(-1, 2, self._architecture.values["key_length"] // 2)
        return scale, offset, rows.transpose(1, 2).flatten()


def read_tensor(file: Path, tensor: gguf.ReaderTensor) -> Tensor:
    """Return a tensor's values in fp32. They are read anew, since the reader's own map would stay in memory."""
    data = np.fromfile(file, tensor.data.dtype, tensor.data.size, offset=tensor.data_offset)
    return torch.from_numpy(gguf.dequantize(data.reshape(tensor.data.shape), tensor.tensor_type))


def rounded_like_gguf(model: PreTrainedModel, dtype: str) -> dict[str, Tensor]:
    """Return the weights, with each matrix rounded as a converter does, for a file whose tensors we cannot name."""

    def rounded(entry: _Entry, whole: Tensor) -> Tensor:
        kind = _matrix_type(entry.shape, dtype)
        return entry.part(torch.from_numpy(gguf.dequantize(_quantized(entry.name, entry.part(whole), kind), kind)))

    matrices = (entry for entry in _parameters(model) if entry.weight.ndim > 1)
    found = {id(entry.weight): lazily(entry.weight, partial(rounded, entry)) for entry in matrices}
    return {name: found.get(id(value), value) for name, value in model.state_dict(keep_vars=True).items()}


def _parameters(module: nn.Module) -> Iterator[_Entry]:
    for name, weight in module.named_parameters():
        owner = module.get_submodule(name.rpartition(".")[0])
        yield _Entry(name, weight, transposed=weight.ndim == 2 and isinstance(owner, Conv1D))


def _entries(model: PreTrainedModel, architecture: Architecture) -> Iterator[_Entry]:
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(known, architecture.values["block_count"])
    prefix = "transformer" if architecture.name == "gpt2" else "model"
    for entry in _parameters(getattr(model.base_model, "language_model", model.base_model)):
        parts: dict[str, int | None] = {entry.name: None}
        if entry.name.endswith("experts.gate_up_proj"):
            parts = {entry.name.replace("gate_up", half) + ".weight": at for at, half in enumerate(("gate", "up"))}
        elif entry.name.endswith("experts.down_proj"):
            parts = {f"{entry.name}.weight": None}
        for part, half in parts.items():
            found = names.get_name(f"{prefix}.{part}", try_suffixes=(".weight", ".bias"))
            if found is None:
                raise InputError(f"llama.cpp's {architecture.name} has no place for the tensor {part}.")
            yield _Entry(found, entry.weight, entry.transposed, half)
    head = model.get_output_embeddings().weight
    if head is not model.get_input_embeddings().weight:
        if architecture.name in _ALWAYS_TIED:
            raise InputError(f"llama.cpp's {architecture.name} has no head apart from the embedding; this model has.")
        yield _Entry("output.weight", head, False)


def _matrix_type(shape: torch.Size, dtype: str) -> Type:
    if dtype == "q8_0" and shape[-1] % _Q8_BLOCK == 0:
        return Type.Q8_0
    return Type.F16


def _quantized(name: str, values: Tensor, kind: Type) -> np.ndarray:
    pieces = []
    for rows in values.reshape(-1, values.shape[-1]).split(_VALUES_AT_ONCE // values.shape[-1] + 1):
        pieces.append(gguf.quantize(np.ascontiguousarray(rows.numpy()), kind))
        if not np.isfinite(gguf.dequantize(pieces[-1], kind)).all():
            remedy = "Try `dtype=q8_0` or `format=merged`."
            raise InputError(f"{name} has values beyond the range of {kind.name}.", remedy=remedy)
    return np.concatenate(pieces).reshape(*values.shape[:-1], -1)


def _scale(name: str, architecture: Architecture) -> float:
    """llama.cpp fixes Gemma's attention scale, so another one goes into the last weights that a query passes."""
    last = "attn_q_norm" if architecture.name == "gemma3" else "attn_q"
    if f".{last}." in name:
        return architecture.query_scale
    return 1.0


def _rope_factors(model: PreTrainedModel, architecture: Architecture) -> np.ndarray | None:
    """By how much Llama 3 slows each frequency, read off the model's own table."""
    if architecture.name != "llama" or model.config.get_text_config().rope_parameters.get("rope_type") != "llama3":
        return None
    size = architecture.values["key_length"]
    plain = architecture.values["rope_freq_base"] ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
    return (plain / model.get_decoder().rotary_emb.inv_freq).float().numpy()
