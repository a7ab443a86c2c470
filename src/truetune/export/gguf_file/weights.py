"""A model's tensors under llama.cpp's names, in its order and number types."""

from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from truetune import console
from truetune.errors import InputError
from truetune.export.gguf_file.architecture import Architecture

Type = gguf.GGMLQuantizationType
_KEPT_EXACT = ("position_embd.weight", "ffn_gate_inp.weight")
_ALWAYS_TIED = ("gemma", "gemma2")
_Q8_BLOCK = 32


def add_weights(writer: gguf.GGUFWriter, model: Any, architecture: Architecture, dtype: str) -> None:
    """Also rounds the model's own weights to what the file holds, so that the drift can be measured."""
    unquantized = 0
    for name, weight in _named_weights(model, architecture):
        kind = Type.F32 if weight.ndim == 1 or name.endswith(_KEPT_EXACT) else _matrix_type(weight, dtype)
        unquantized += dtype == "q8_0" and kind == Type.F16
        data = _rounded(name, weight, kind, _scale(name, architecture))
        if architecture.name.startswith("gemma") and name.endswith("norm.weight"):
            data = data + _scale(name, architecture)  # Gemma multiplies by 1 + weight
        if architecture.name == "llama" and (".attn_q." in name or ".attn_k." in name):
            data = _pair_rotated_rows(data, architecture.values["key_length"])
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    if (factors := _rope_factors(model, architecture)) is not None:
        writer.add_tensor("rope_freqs.weight", factors)
    if unquantized:
        console.notice(f"{unquantized} tensors stay F16: Q8_0 needs rows whose length is a multiple of {_Q8_BLOCK}.")


def round_like_gguf(model: Any, dtype: str) -> None:
    """Round each matrix as a converter does, for a model whose tensors we cannot name."""
    for name, weight in _parameters(model):
        if weight.ndim > 1:
            _rounded(name, weight, _matrix_type(weight, dtype))


def _parameters(module: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Views of the weights with a row for each output, which GPT-2 has the other way round."""
    for name, parameter in module.named_parameters():
        transposed = parameter.ndim == 2 and isinstance(module.get_submodule(name.rpartition(".")[0]), Conv1D)
        yield name, parameter.data.T if transposed else parameter.data


def _named_weights(model: Any, architecture: Architecture) -> Iterator[tuple[str, torch.Tensor]]:
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(known, architecture.values["block_count"])
    prefix = "transformer" if architecture.name == "gpt2" else "model"
    for name, weight in _parameters(getattr(model.base_model, "language_model", model.base_model)):
        parts = {name: weight}
        if name.endswith("experts.gate_up_proj"):
            gate, up = weight.chunk(2, dim=1)
            parts = {name.replace("gate_up", "gate") + ".weight": gate, name.replace("gate_up", "up") + ".weight": up}
        elif name.endswith("experts.down_proj"):
            parts = {f"{name}.weight": weight}
        for part, view in parts.items():
            if (found := names.get_name(f"{prefix}.{part}", try_suffixes=(".weight", ".bias"))) is None:
                raise InputError(f"llama.cpp's {architecture.name} has no place for the tensor {part}.")
            yield found, view
    head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    if head is not embedding:
        if architecture.name in _ALWAYS_TIED:
            raise InputError(f"llama.cpp's {architecture.name} has no head apart from the embedding; this model has.")
        yield "output.weight", head.data


def _matrix_type(weight: torch.Tensor, dtype: str) -> Type:
    return Type.Q8_0 if dtype == "q8_0" and weight.shape[-1] % _Q8_BLOCK == 0 else Type.F16


def _rounded(name: str, weight: torch.Tensor, kind: Type, scale: float = 1.0) -> np.ndarray:
    data = gguf.quantize(np.ascontiguousarray(weight.float().numpy() * scale), kind)
    restored = torch.from_numpy(gguf.dequantize(data, kind))
    if not restored.isfinite().all():
        raise InputError(f"{name} has values beyond the range of {kind.name}. Try --dtype q8_0 or --format merged.")
    weight.copy_(restored / scale)
    return data


def _scale(name: str, architecture: Architecture) -> float:
    """llama.cpp fixes Gemma's attention scale, so another one goes into the last weights that a query passes."""
    last = "attn_q_norm" if architecture.name == "gemma3" else "attn_q"
    return architecture.query_scale if f".{last}." in name else 1.0


def _pair_rotated_rows(data: np.ndarray, head_size: int) -> np.ndarray:
    """transformers rotates row i of a head with row i + half; llama.cpp's Llama rotates neighbours."""
    return data[np.arange(len(data)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1).ravel()]


def _rope_factors(model: Any, architecture: Architecture) -> np.ndarray | None:
    """By how much Llama 3 slows each frequency, read off the model's own table."""
    if architecture.name != "llama" or model.config.get_text_config().rope_parameters.get("rope_type") != "llama3":
        return None
    size = architecture.values["key_length"]
    plain = architecture.values["rope_freq_base"] ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
    return (plain / model.get_decoder().rotary_emb.inv_freq).float().numpy()
