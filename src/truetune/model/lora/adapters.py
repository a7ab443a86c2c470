"""LoRA, in peft's format."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import peft
import torch
from torch import Tensor, nn

from truetune import console
from truetune.config import Settings
from truetune.errors import InputError, first_line
from truetune.model.layers.classifier import SCORE, is_classifier
from truetune.model.lora import saved
from truetune.model.lora.targets import (
    FUSED,
    Targets,
    find_targets,
    find_whole,
    is_tied,
    matching,
    shortest,
    table_names,
)
from truetune.model.spec import ModelSpec


def attach_adapter(model: Any, spec: ModelSpec, settings: Settings, tokens: Sequence[int] = ()) -> Any:
    """The model with the run's adapter on it. The rows of `tokens` in its embedding and head train too.

    On a model with no weights, the LoRA matrices are still real, and on the CPU.
    """
    if spec.adapter and not settings.trains:
        return saved.load_adapter(model, spec)
    if spec.adapter and not settings.lora_r:
        console.notice(f"The adapter in {spec.adapter} is merged into its base, whose own weights are trained.")
        return saved.merge_adapter(saved.load_adapter(model, spec)).requires_grad_(True)

    learned = saved.read_adapter(model, spec) if spec.adapter else saved.Learned()
    whole = find_whole(model, [*settings.modules_to_save, *[SCORE] * is_classifier(spec.config)])
    targets = find_targets(
        model, settings.lora_target_modules, whole | set(learned.whole), not settings.freeze_vision_tower
    )
    tokens = sorted({*tokens, *(token for rows in learned.rows.values() for token in rows)})
    adapted = _inject(model, spec, settings, targets | learned.targets, whole | set(learned.whole), tokens)
    saved.keep_in_fp32(adapted)
    for name, layer in saved.lora_layers(model):
        _start(layer, name, settings)
    if spec.adapter:
        saved.carry_over(learned, model, spec)
        console.notice(f"Training continues the adapter in {spec.adapter}; the result holds what both runs learned.")
        _freeze_unnamed(model, learned.factors.keys() - targets.modules - targets.experts, learned.whole.keys() - whole)
    return adapted


def _inject(
    model: Any, spec: ModelSpec, settings: Settings, targets: Targets, whole: set[str], tokens: list[int]
) -> Any:
    if targets.experts and settings.use_dora:
        raise InputError(
            "DoRA cannot adapt the experts' stacked weights. "
            "Leave use_dora out, or name the attention's layers alone in lora_target_modules."
        )
    if targets.experts and settings.lora_dropout:
        console.notice("lora_dropout does not reach the experts, since peft's format has none for stacked weights.")
    names, tables = [name for name, _ in model.named_modules()], table_names(model)
    rank, alpha = int(settings.lora_r or 0), settings.lora_alpha or 2.0 * (settings.lora_r or 0)
    # Two matrices in one get twice the rank, at the same scale. peft expects that when it loads the adapter.
    doubled = [rf".*\.{re.escape(FUSED)}"] if matching(targets.experts, [FUSED]) else []
    modules = shortest(targets.modules, names)
    config = peft.LoraConfig(
        # With no task, peft records the model's class.
        task_type="SEQ_CLS" if is_classifier(spec.config) else "CAUSAL_LM" if spec.is_plain_causal_lm else None,
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=0.0 if targets.experts else settings.lora_dropout,
        target_modules=modules,
        target_parameters=shortest(targets.experts, (name for name, _ in model.named_parameters())) or None,
        rank_pattern=dict.fromkeys(doubled, 2 * rank),
        alpha_pattern=dict.fromkeys(doubled, alpha * (2**0.5 if settings.use_rslora else 2)),
        modules_to_save=sorted(whole) or None,
        ensure_weight_tying=is_tied(model) and whole.issuperset(tables),
        trainable_token_indices=_token_rows(model, tokens, targets.modules | whole),
        use_dora=settings.use_dora,
        use_rslora=settings.use_rslora,
    )
    try:
        adapted = saved.with_config(model, config, spec)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"Cannot put this adapter on {spec.base}: {first_line(error)}") from None
    config = adapted.peft_config["default"]
    config.base_model_name_or_path, config.target_modules = spec.base, modules
    return adapted


def rescale_released(model: Any) -> None:
    """Version 0.1.0 gave rsLoRA on the experts' fused matrix √2 times its scale. That factor moves into B."""
    for _, layer in saved.lora_layers(model):
        if getattr(layer, "parameter_name", "") == FUSED and layer.use_rslora["default"]:
            with torch.no_grad():
                layer.lora_B["default"].weight.mul_(2**0.5)
            console.notice("The experts' adapters are rescaled for rsLoRA's corrected scale, to the same outputs.")


def _token_rows(model: Any, tokens: list[int], adapted: frozenset[str]) -> dict[str, list[int]] | None:
    tables = table_names(model)
    if is_tied(model):  # peft lets the head follow the embedding
        tables = tables[:1] if adapted.isdisjoint(tables) else []
    if not tokens or not (tables := [name for name in tables if name not in adapted]):
        return None
    listed = ", ".join(map(str, tokens[:8])) + ", ..." * (len(tokens) > 8)
    console.notice(f"The embedding and head rows of new or untrained tokens train with the adapter (ids {listed}).")
    return dict.fromkeys(tables, tokens)


def _start(layer: Any, name: str, settings: Settings) -> None:
    """peft's initial values, but drawn from the seed and the name alone."""
    if "default" in layer.lora_embedding_A:
        zero, drawn = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
        drawn.data.copy_(torch.randn(drawn.shape, generator=_generator(name, settings.seed)))
    else:
        zero, drawn = layer.lora_B["default"].weight, layer.lora_A["default"].weight
        drawn.data.copy_(initial_lora_a(name, drawn.shape, settings.seed))
        if settings.lora_dropout and not hasattr(layer, "parameter_name"):  # beside experts, the config cannot say it
            layer.lora_dropout["default"] = nn.Dropout(settings.lora_dropout)
    zero.data.zero_()


def initial_lora_a(name: str, shape: Sequence[int], seed: int) -> Tensor:
    """`name` is the adapted layer's, in the plain model."""
    bound = shape[1] ** -0.5
    return torch.empty(*shape, device="cpu").uniform_(-bound, bound, generator=_generator(name, seed))


def _generator(name: str, seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:7]))


def _freeze_unnamed(model: Any, layers: set[str], whole: set[str]) -> None:
    for name, layer in saved.lora_layers(model):
        if name in layers:
            for part in layer.adapter_layer_names:
                getattr(layer, part).requires_grad_(False)
    for name in whole:
        model.get_submodule(name).requires_grad_(False)
    if unnamed := sorted({name.rpartition(".")[2] for name in layers | whole}):
        console.notice(f"The adapter keeps what it learned in {', '.join(unnamed)}, but this run does not train that.")
