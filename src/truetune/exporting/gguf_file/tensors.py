"""How each of a model's weights stands in a GGUF file: under which name, in which order and at which scale."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import gguf
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from truetune.errors import InputError
from truetune.exporting.gguf_file.architecture import Architecture

_ALWAYS_TIED = ("gemma", "gemma2")
_NORMS_FROM_ZERO = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe")  # they multiply by 1 + w
_NOT_ROTATED = 1e30  # by which a frequency of zero is slowed
# The ends of names that llama.cpp's own table knows only in another spelling.
_RESPELLED = {
    "experts.down_proj": "experts.down_proj.weight",
    "experts.gate_up_proj": "experts.gate_up_proj.weight",
    "linear_attn.dt_bias": "linear_attn.dt_proj.bias",
    "layer_scalar": "layer_scalar.weight",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
}


@dataclass(frozen=True)
class Entry:
    """A tensor of the file, and how it is made of the model's weight.

    Attributes:
        name: llama.cpp's name for it.
        transposed: The file has a row for each output, and GPT-2 a column.
        half: Which half it is of the experts' fused gate and up weights.
        rows: The weight's rows in the file's order, where that is another.
        columns: The same for its columns.
        scale: The file's values are the weight's times this, plus `offset`.
        is_log_decay: The weight is the logarithm of a rate of decay, and the file has minus that rate.
    """

    name: str
    weight: Tensor
    transposed: bool = False
    half: int | None = None
    rows: Tensor | None = None
    columns: Tensor | None = None
    scale: float = 1.0
    offset: float = 0.0
    is_log_decay: bool = False

    @property
    def shape(self) -> torch.Size:
        return self._part(torch.empty(self.weight.shape, device="meta")).shape

    def stored(self, whole: Tensor) -> Tensor:
        """Return the file's values in fp32, given those of the model's weight."""
        values = self._part(whole).float()
        if self.is_log_decay:
            values = -values.exp()
        if (self.scale, self.offset) != (1, 0):
            values = values * self.scale + self.offset
        if self.rows is not None:
            values = values[self.rows]
        if self.columns is not None:
            values = values[:, self.columns]
        return values

    def restored(self, values: Tensor) -> Tensor:
        """Undo `stored`, and use up `values` in doing so. A half gives its half of the weight."""
        if self.columns is not None:
            values = values[:, self.columns.argsort()]
        if self.rows is not None:
            values = values[self.rows.argsort()]
        values = values.sub_(self.offset).div_(self.scale)
        if self.is_log_decay:
            values = values.neg().log()
        if self.transposed:
            return values.T.contiguous()
        if self.half is not None:
            return values
        return values.reshape(self.weight.shape)

    def _part(self, whole: Tensor) -> Tensor:
        if self.transposed:
            return whole.T
        if self.half is not None:
            return whole.chunk(2, dim=1)[self.half]
        if ".ssm_conv1d." in self.name:
            return whole.squeeze(1)
        return whole


def entries_of(model: PreTrainedModel, architecture: Architecture) -> Iterator[Entry]:
    """Yield the file's tensors. Raises `InputError` for a weight that it has no place for."""
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(known, architecture.values["block_count"])
    prefix = "transformer" if architecture.name == "gpt2" else "model"
    rows = len(model.get_input_embeddings().weight)
    for entry in plain_entries(getattr(model.base_model, "language_model", model.base_model)):
        for part in _parts(entry, architecture):
            found = names.get_name(f"{prefix}.{part.name}", try_suffixes=(".weight", ".bias", ".scale"))
            if found is None:
                raise InputError(f"llama.cpp's {architecture.name} has no place for the tensor {part.name}.")
            if found == "per_layer_token_embd.weight" and len(part.weight) != rows:
                raise InputError(f"llama.cpp's {architecture.name} needs a per-layer embedding for every token.")
            yield _with_changes(replace(part, name=found), architecture)
    head = model.get_output_embeddings().weight
    if head is not model.get_input_embeddings().weight:
        if architecture.name in _ALWAYS_TIED:
            raise InputError(f"llama.cpp's {architecture.name} has no head apart from the embedding; this model has.")
        yield Entry("output.weight", head)


def plain_entries(module: nn.Module) -> Iterator[Entry]:
    """Yield each of a module's stored tensors under its own name, with a row for each output."""
    for name, weight in module.state_dict(keep_vars=True).items():
        owner = module.get_submodule(name.rpartition(".")[0])
        yield Entry(name, weight, transposed=weight.ndim == 2 and isinstance(owner, Conv1D))


def rope_factors(model: PreTrainedModel, architecture: Architecture) -> Tensor | None:
    """Return by how much Llama 3 or Gemma 4 slows each frequency, read off the model's own table."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", {})
    if architecture.name == "gemma4":
        frequencies = model.get_decoder().rotary_emb.full_attention_inv_freq
    elif architecture.name == "llama" and rope.get("rope_type") == "llama3":
        frequencies = model.get_decoder().rotary_emb.inv_freq
    else:
        return None
    size = architecture.values["key_length"]
    plain = architecture.values["rope_freq_base"] ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
    return (plain / frequencies).clamp(max=_NOT_ROTATED).float()


def _parts(entry: Entry, architecture: Architecture) -> list[Entry]:
    name = entry.name
    for ending, spelling in _RESPELLED.items():
        if name.endswith(ending):
            name = name.removesuffix(ending) + spelling
    if ".gate_up_proj." in name and architecture.name != "gemma4":
        halves = enumerate(("gate", "up"))
        return [replace(entry, name=name.replace("gate_up", kind), half=half) for half, kind in halves]
    return [replace(entry, name=name)]


def _with_changes(entry: Entry, architecture: Architecture) -> Entry:
    family = architecture.name
    if entry.name.startswith("blk."):
        kind = entry.name.split(".")[2]
    else:
        kind = entry.name.partition(".")[0]
    # llama.cpp fixes Gemma's attention scale, so another one goes into the last weights that a query passes.
    if kind == ("attn_q_norm" if family == "gemma3" else "attn_q"):
        entry = replace(entry, scale=architecture.query_scale)
    if family in _NORMS_FROM_ZERO and kind.endswith("norm") and kind != "ssm_norm":
        entry = replace(entry, offset=entry.scale)
    if family == "llama" and kind in ("attn_q", "attn_k"):
        # transformers rotates row i of a head with row i + half; llama.cpp's Llama rotates neighbours.
        rows = torch.arange(entry.shape[0]).view(-1, 2, architecture.values["key_length"] // 2)
        return replace(entry, rows=rows.transpose(1, 2).flatten())
    if family.startswith("qwen35"):
        return _with_value_heads_in_turn(entry, kind, architecture)
    return entry


def _with_value_heads_in_turn(entry: Entry, kind: str, architecture: Architecture) -> Entry:
    """transformers groups linear attention's value heads by their key head. llama.cpp has the key heads take turns."""
    key_heads = architecture.values["ssm_group_count"]
    size = architecture.values["ssm_state_size"]
    heads = torch.arange(architecture.values["ssm_time_step_rank"]).view(key_heads, -1).T.flatten()
    channels = (heads[:, None] * size + torch.arange(size)).flatten()
    if kind in ("ssm_alpha", "ssm_beta", "ssm_dt", "ssm_a"):
        return replace(entry, rows=heads, is_log_decay=kind == "ssm_a")
    if kind == "attn_gate":
        return replace(entry, rows=channels)
    if kind == "ssm_out":
        return replace(entry, columns=channels)
    if kind in ("attn_qkv", "ssm_conv1d"):
        queries_and_keys = 2 * key_heads * size
        return replace(entry, rows=torch.cat([torch.arange(queries_and_keys), queries_and_keys + channels]))
    return entry
