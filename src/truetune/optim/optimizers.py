"""The optimizer that the settings name, over the model's trained parameters."""

from typing import Any

import torch
from torch import nn

from truetune.console import notice
from truetune.errors import InputError, first_line, require
from truetune.model.precision import has_fast_bf16
from truetune.optim.muon import Muon
from truetune.settings import Settings

_FUSED_DEVICES = ("cpu", "cuda", "mps", "xpu")
_BITSANDBYTES = {  # bits of state, and whether it is paged
    "paged_adamw_32bit": (32, True),
    "adamw_8bit": (8, False),
    "adamw_bnb_8bit": (8, False),
    "paged_adamw_8bit": (8, True),
}
_VOCABULARY_MODULES = {"lm_head", "embed_out", "embed_tokens", "wte"}


def build_optimizer(model: nn.Module, settings: Settings, device: torch.device | str) -> torch.optim.Optimizer:
    name, device = settings.optim or "adamw", torch.device(device)
    groups = parameter_groups(model, settings.weight_decay or 0.0, muon=name == "muon")
    rate = settings.learning_rate or 0.0
    if name == "sgd":
        if ignored := settings.changed("adam_beta1", "adam_epsilon"):
            notice(f"{ignored[0]} is ignored: optim is sgd.")
        return torch.optim.SGD(groups, lr=rate)
    beta2 = 0.999 if settings.adam_beta2 is None else settings.adam_beta2
    adam: dict[str, Any] = {"lr": rate, "betas": (settings.adam_beta1, beta2), "eps": settings.adam_epsilon}
    fused = True if device.type in _FUSED_DEVICES and settings.fast_paths else None
    if name == "muon":
        if settings.deepspeed:
            raise InputError("optim muon needs whole matrices, and DeepSpeed flattens them. Use fsdp, or optim adamw.")
        dtype = torch.bfloat16 if settings.precision == "bf16" and has_fast_bf16(device) else torch.float32
        return Muon(groups, **adam, dtype=dtype, fused=fused)
    if name in _BITSANDBYTES and (optimizer := _bitsandbytes(model, groups, adam, settings, device)):
        return optimizer
    return torch.optim.AdamW(groups, **adam, fused=fused)


def parameter_groups(model: nn.Module, weight_decay: float, muon: bool = False) -> list[dict[str, Any]]:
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
        key = (decays, options.get("muon"), getattr(parameter, "device_mesh", None))
        groups.setdefault(key, {"params": [], **options})["params"].append(parameter)
    if not groups:
        raise InputError("The model has no parameter to train. Check lora_target_modules.")
    return list(groups.values())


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
        elif hasattr(type(module), "get_output_embeddings") and (head := module.get_output_embeddings()):
            found.update(map(id, head.parameters()))
    return found


def _bitsandbytes(
    model: nn.Module, groups: list[dict[str, Any]], adam: dict[str, Any], settings: Settings, device: torch.device
) -> torch.optim.Optimizer | None:
    """None, after a notice, where torch's AdamW has to stand in."""
    name = str(settings.optim)
    bits, paged = _BITSANDBYTES[name]
    instead = "torch's AdamW, with 32-bit state, is used in its place."
    if settings.deepspeed or any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        notice(f"optim {name} cannot update sharded weights: {instead}")
        return None
    if paged and device.type != "cuda":
        paged = False
        used = instead if bits == 32 else "adamw_8bit, which is not paged, is used in its place."
        notice(f"optim {name} pages its state out of an NVIDIA GPU, and this run is on {device.type}: {used}")
        if bits == 32:
            return None
    library = require("bitsandbytes", "quantize", f"optim {name}").optim
    kind = getattr(library, f"{'Paged' if paged else ''}AdamW{bits}bit")
    if problem := _fails_on(kind, device):
        notice(f"bitsandbytes cannot run optim {name} on {device.type} ({problem}): {instead}")
        return None
    optimizer: torch.optim.Optimizer = kind(groups, **adam)
    _keep_embedding_state_exact(optimizer, model)
    return optimizer


def _fails_on(kind: Any, device: torch.device) -> str | None:
    """Which devices have the kernels depends on the build, so try a step."""
    probe = nn.Parameter(torch.zeros(64, 64, device=device))
    probe.grad = torch.ones_like(probe)
    try:
        kind([probe]).step()
    except (RuntimeError, NotImplementedError, AttributeError, ValueError) as error:
        return first_line(error)
    return None


def _keep_embedding_state_exact(optimizer: Any, model: nn.Module) -> None:
    """Rare tokens' moments round to nothing in 8 bits, which makes training unstable."""
    # The library's manager is global and keyed by position: it would carry these overrides into the next run.
    optimizer.mng = object.__new__(type(optimizer.mng))
    optimizer.mng.initialize()
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight.requires_grad:
            optimizer.mng.register_module_override(module, "weight", {"optim_bits": 32})
