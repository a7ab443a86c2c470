"""The optimizer that the settings name, over the model's trained parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import nn

from truetune.compat import multiply_all, own_overrides
from truetune.config import RunConfig
from truetune.errors import InputError, first_line, require
from truetune.model.precision import DTYPES, has_fast_bf16
from truetune.notices import notice
from truetune.optim.kahan import KahanAdamW
from truetune.optim.muon import Muon, Shard

_FUSED_DEVICES = ("cpu", "cuda", "mps", "xpu")
_BITSANDBYTES = {  # bits of state, and whether it is paged
    "paged_adamw_32bit": (32, True),
    "adamw_8bit": (8, False),
    "adamw_bnb_8bit": (8, False),
    "paged_adamw_8bit": (8, True),
}
_INSTEAD = "torch's AdamW, with 32-bit state, is used in its place."
_VOCABULARY_MODULES = {"lm_head", "embed_out", "embed_tokens", "wte"}


@dataclass(frozen=True)
class OptimizerConfig:
    """The settings, from three parts of a config, that an optimizer is built from."""

    optim: str = "adamw"
    learning_rate: float = 0.0
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    loraplus_lr_ratio: float = 1.0
    pipeline_parallel_size: int = 1
    precision: str = "fp32"
    fast_paths: bool = True

    @classmethod
    def of(cls, config: RunConfig) -> "OptimizerConfig":
        """Make the config of a run's optimizer.

        A setting that is still open, as for a model that only scores, takes its default here.
        """
        values = {field.name: config.value(field.name) for field in fields(cls)}
        return cls(**{name: value for name, value in values.items() if value is not None})


def build_optimizer(
    model: nn.Module, config: OptimizerConfig, device: torch.device, shards: Mapping[nn.Parameter, Shard] | None = None
) -> torch.optim.Optimizer:
    """Build the optimizer that `optim` names. `shards` is given where it sees parts of the weights only."""
    name = config.optim
    groups = parameter_groups(model, config.weight_decay, name == "muon", config.loraplus_lr_ratio)
    if not groups and config.pipeline_parallel_size == 1:
        raise InputError("The model has no parameter to train.", remedy="Check `lora_target_modules`.")
    groups = groups or [{"params": []}]  # a stage whose layers are all frozen
    if name == "sgd":
        for ignored in ("adam_beta1", "adam_epsilon"):
            if getattr(config, ignored) != getattr(OptimizerConfig, ignored):
                notice("settings_unused", f"{ignored} is ignored: optim is sgd.", settings=[ignored])
        return torch.optim.SGD(groups, lr=config.learning_rate)
    if name == "adafactor":  # as transformers' Trainer sets it up
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=config.learning_rate, scale_parameter=False, relative_step=False)
    betas = config.adam_beta1, config.adam_beta2
    adam: dict[str, Any] = {"lr": config.learning_rate, "betas": betas, "eps": config.adam_epsilon}
    fused = None
    if device.type in _FUSED_DEVICES and config.fast_paths:
        fused = True
    if name == "adamw_kahan":
        return KahanAdamW(groups, **adam, fuse=device.type == "cuda" and config.fast_paths)
    if name == "muon":
        in_bf16 = DTYPES[config.precision] == torch.bfloat16 and has_fast_bf16(device)
        dtype = torch.bfloat16 if in_bf16 else torch.float32
        return Muon(groups, **adam, dtype=dtype, fused=fused, shards=shards)
    if name in _BITSANDBYTES and shards is not None:
        _say_replaced(f"optim {name} cannot update sharded weights: {_INSTEAD}")
    elif name in _BITSANDBYTES:
        optimizer = _bitsandbytes(model, groups, adam, name, device)
        if optimizer is not None:
            return optimizer
    return torch.optim.AdamW(groups, **adam, fused=fused)


def scaled_step(optimizer: Any, gradients: list[torch.Tensor], factor: float) -> None:
    """Step on the gradients times `factor`. A fused optimizer applies it in the pass that updates the weights."""
    firsts = [group["params"][0] for group in optimizer.param_groups if group["params"]]
    is_sharded = any(hasattr(parameter, "device_mesh") for parameter in firsts)
    can_fuse = bool(gradients) and gradients[0].device.type in ("cpu", "cuda") and not is_sharded
    if isinstance(optimizer, KahanAdamW):
        optimizer.grad_scale = torch.tensor(1 / factor, dtype=torch.float64)
    elif optimizer.defaults.get("fused") and can_fuse:
        if factor == 1:
            optimizer.grad_scale = None
        else:
            optimizer.grad_scale = gradients[0].new_full((), 1 / factor, dtype=torch.float32)
    elif factor != 1 and gradients:
        multiply_all(gradients, factor)
    optimizer.step()


def parameter_groups(
    model: nn.Module, weight_decay: float, muon: bool = False, loraplus_lr_ratio: float = 1.0
) -> list[dict[str, Any]]:
    """Trained parameters, grouped by their treatment. A fused kernel also needs a group to be on one mesh."""
    not_hidden = _vocabulary_parameters(model)
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        decays = _is_weight_matrix(name, parameter, owner)
        options: dict[str, Any] = {"weight_decay": weight_decay if decays else 0.0}
        if muon:
            options["muon"] = decays and id(parameter) not in not_hidden and not isinstance(owner, nn.Conv1d)
        if loraplus_lr_ratio != 1 and _is_faster_in_loraplus(name, parameter):
            options["lr_scale"] = loraplus_lr_ratio
        key = (decays, options.get("muon"), options.get("lr_scale"), getattr(parameter, "device_mesh", None))
        groups.setdefault(key, {"params": [], **options})["params"].append(parameter)
    return list(groups.values())


def _is_faster_in_loraplus(name: str, parameter: nn.Parameter) -> bool:
    """B matrices, and as in peft, vectors such as DoRA's lengths."""
    return "lora_B" in name or "lora_embedding_B" in name or len(getattr(parameter, "ds_shape", parameter.shape)) == 1


def _is_weight_matrix(name: str, parameter: nn.Parameter, owner: nn.Module) -> bool:
    """Some norms and the biases of stacked experts have two dimensions, so the shape alone does not tell."""
    shape = getattr(parameter, "ds_shape", parameter.shape)  # ZeRO 3 leaves an empty tensor in a parameter's place
    return not (len(shape) < 2 or name.endswith(("bias", "A_log")) or "Norm" in type(owner).__name__)


def _vocabulary_parameters(model: nn.Module) -> set[int]:
    """Embeddings and the head, with any adapters on them."""
    found: set[int] = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) or name.rpartition(".")[2] in _VOCABULARY_MODULES:
            found.update(map(id, module.parameters()))
        elif hasattr(type(module), "get_output_embeddings") and module.get_output_embeddings():
            found.update(map(id, module.get_output_embeddings().parameters()))
    return found


def _bitsandbytes(
    model: nn.Module, groups: list[dict[str, Any]], adam: dict[str, Any], name: str, device: torch.device
) -> torch.optim.Optimizer | None:
    """Return None, after a notice, where torch's AdamW is used instead."""
    bits, paged = _BITSANDBYTES[name]
    if paged and device.type != "cuda":
        paged = False
        why = f"optim {name} pages its state out of an NVIDIA GPU, and this run is on {device.type}"
        if bits == 32:
            _say_replaced(f"{why}: {_INSTEAD}")
            return None
        _say_replaced(f"{why}: adamw_8bit, which is not paged, is used in its place.")
    library = require("bitsandbytes", "quantize", f"optim {name}").optim
    kind = getattr(library, f"{'Paged' if paged else ''}AdamW{bits}bit")
    problem = _fails_on(kind, device)
    if problem:
        _say_replaced(f"bitsandbytes cannot run optim {name} on {device.type} ({problem}): {_INSTEAD}")
        return None
    optimizer: torch.optim.Optimizer = kind(groups, **adam)
    _keep_embedding_state_exact(optimizer, model)
    return optimizer


def _say_replaced(text: str) -> None:
    notice("optimizer_replaced", text, settings=["optim"])


def _fails_on(kind: Any, device: torch.device) -> str | None:
    """Which devices have the kernels depends on the build, so try a step."""
    probe = nn.Parameter(torch.zeros(64, 64, device=device))
    probe.grad = torch.ones_like(probe)
    try:
        kind([probe]).step()
    except (RuntimeError, NotImplementedError, AttributeError, ValueError) as error:
        return first_line(error)
    return None


def _keep_embedding_state_exact(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    """Rare tokens' moments round to nothing in 8 bits, which makes training unstable."""
    overrides = own_overrides(optimizer)
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight.requires_grad:
            overrides.register_module_override(module, "weight", {"optim_bits": 32})
