"""LoRA, in peft's format."""

import hashlib
import re
from collections.abc import Sequence

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.config import AdapterSettings, RunConfig
from truetune.errors import InputError, first_line
from truetune.model.experts.routed import is_experts
from truetune.model.lora import saved
from truetune.model.lora.targets import (
    FUSED,
    Targets,
    adapter_targets,
    find_whole,
    is_tied,
    matching,
    shortest,
    table_names,
)
from truetune.model.spec import ModelSpec
from truetune.model.vocabulary import per_layer_embedding
from truetune.notices import notice

_LISTED_TOKENS = 8


def attach_adapter(
    model: PreTrainedModel, spec: ModelSpec, config: RunConfig, tokens: Sequence[int] = ()
) -> PreTrainedModel | peft.PeftModel:
    """Put the run's adapter on a model. The rows of `tokens` in its embedding and head train too.

    On a model with no weights, the LoRA matrices are still real, and on the CPU.
    """
    settings = config.adapter
    if spec.adapter and not config.trains:
        return saved.load_adapter(model, spec)
    if spec.adapter and not settings.lora_r:
        notice(
            "adapter_merged", f"The adapter in {spec.adapter} is merged into its base, whose own weights are trained."
        )
        return saved.merge_adapter(saved.load_adapter(model, spec)).requires_grad_(True)

    if spec.adapter:
        learned = saved.read_adapter(model, spec)
    else:
        learned = saved.Learned()
    trained_whole = find_whole(model, [*settings.modules_to_save, *spec.head.always_trained])
    whole = trained_whole | set(learned.whole)
    targets = adapter_targets(model, settings, whole)
    all_targets = targets | learned.targets
    learned_tokens = {token for name in table_names(model) for token in learned.rows.get(name, ())}
    trained_rows = _trained_rows(model, sorted({*tokens, *learned_tokens}), all_targets.modules | whole)
    kept_rows = _kept_rows(model, spec, all_targets.modules | whole)
    lora = _lora_config(model, spec, settings, all_targets, whole, trained_rows | kept_rows)
    adapted = _inject(model, spec, lora)
    saved.keep_in_fp32(adapted)
    for name in kept_rows:
        model.get_submodule(name).requires_grad_(False)
    for name, layer in saved.lora_layers(model):
        _start(layer, name, settings.lora_dropout, config.training.seed)
    if spec.adapter:
        saved.carry_over(learned, model, spec)
        notice(
            "adapter_continued",
            f"Training continues the adapter in {spec.adapter}; the result holds what both runs learned.",
        )
        unnamed_layers = learned.factors.keys() - targets.modules - targets.experts
        _freeze_unnamed(model, unnamed_layers, learned.whole.keys() - trained_whole)
    return adapted


def initial_lora_a(name: str, shape: Sequence[int], seed: int) -> Tensor:
    """Draw a layer's matrix A. `name` is the adapted layer's, in the plain model."""
    bound = shape[1] ** -0.5
    return torch.empty(*shape, device="cpu").uniform_(-bound, bound, generator=_generator(name, seed))


def _lora_config(
    model: PreTrainedModel,
    spec: ModelSpec,
    settings: AdapterSettings,
    targets: Targets,
    whole: set[str],
    token_rows: dict[str, list[int]],
) -> peft.LoraConfig:
    if settings.use_dora and any(map(is_experts, model.modules())):
        notice(
            "no_expert_dora",
            "The experts get no adapter, since peft's format has no DoRA for stacked weights.",
            remedy="To adapt them too, leave `use_dora` out.",
        )
    if targets.experts and settings.lora_dropout:
        notice(
            "no_expert_dropout",
            "lora_dropout does not reach the experts, since peft's format has none for stacked weights.",
            settings=["lora_dropout"],
        )
    rank = int(settings.lora_r or 0)
    alpha = settings.lora_alpha or 2.0 * rank
    # Two matrices in one get twice the rank, at the same scale. peft expects that when it loads the adapter.
    doubled = []
    if matching(targets.experts, [FUSED]):
        doubled = [rf".*\.{re.escape(FUSED)}"]
    doubled_alpha = alpha * (2**0.5 if settings.use_rslora else 2)
    task: str | None = spec.head.peft_task
    if spec.head.predicts_tokens and not spec.is_plain_causal_lm:
        task = None  # peft then records the model's class
    return peft.LoraConfig(
        task_type=task,
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=0.0 if targets.experts else settings.lora_dropout,
        target_modules=shortest(targets.modules, (name for name, _ in model.named_modules())),
        target_parameters=shortest(targets.experts, (name for name, _ in model.named_parameters())) or None,
        rank_pattern=dict.fromkeys(doubled, 2 * rank),
        alpha_pattern=dict.fromkeys(doubled, doubled_alpha),
        modules_to_save=sorted(whole) or None,
        ensure_weight_tying=is_tied(model) and whole.issuperset(table_names(model)),
        trainable_token_indices=token_rows or None,
        use_dora=settings.use_dora,
        use_rslora=settings.use_rslora,
    )


def _inject(model: PreTrainedModel, spec: ModelSpec, lora: peft.LoraConfig) -> peft.PeftModel:
    modules = sorted(lora.target_modules)  # peft rewrites them
    try:
        adapted = saved.with_config(model, lora, spec)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"Cannot put this adapter on {spec.base}: {first_line(error)}") from None
    adapted.peft_config["default"].base_model_name_or_path = spec.base
    adapted.peft_config["default"].target_modules = modules
    return adapted


def _trained_rows(model: PreTrainedModel, tokens: list[int], adapted: frozenset[str]) -> dict[str, list[int]]:
    """Return the rows of the embedding and the head that train, for each of the two that is not `adapted` already."""
    tables = table_names(model)
    if is_tied(model):  # peft lets the head follow the embedding
        tables = tables[:1] if adapted.isdisjoint(tables) else []
    tables = [name for name in tables if name not in adapted]
    if not tokens or not tables:
        return {}
    listed = ", ".join(map(str, tokens[:_LISTED_TOKENS]))
    if len(tokens) > _LISTED_TOKENS:
        listed += ", ..."
    notice(
        "token_rows_trained",
        f"The embedding and head rows of new or untrained tokens train with the adapter (ids {listed}).",
    )
    return dict.fromkeys(tables, tokens)


def _kept_rows(model: PreTrainedModel, spec: ModelSpec, adapted: frozenset[str]) -> dict[str, list[int]]:
    """Return the rows that a per-layer embedding grew by. The adapter holds them, or peft would draw others."""
    table = per_layer_embedding(model)
    if table is None:
        return {}
    name = next(name for name, module in model.named_modules() if module is table)
    grown = list(range(spec.text_config.vocab_size_per_layer_input, table.num_embeddings))
    if grown and name not in adapted:
        return {name: grown}
    return {}


def _start(layer: LoraLayer, name: str, dropout: float, seed: int) -> None:
    """Give a layer peft's initial values, but drawn from the seed and the name alone."""
    if "default" in layer.lora_embedding_A:
        layer.lora_embedding_A["default"].data.zero_()
        b = layer.lora_embedding_B["default"]
        b.data.copy_(torch.randn(b.shape, generator=_generator(name, seed)))
        return
    a = layer.lora_A["default"].weight
    a.data.copy_(initial_lora_a(name, a.shape, seed))
    layer.lora_B["default"].weight.data.zero_()
    if dropout and not hasattr(layer, "parameter_name"):  # beside experts, the config cannot say it
        layer.lora_dropout["default"] = nn.Dropout(dropout)


def _generator(name: str, seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:7]))


def _freeze_unnamed(model: PreTrainedModel, layers: set[str], whole: set[str]) -> None:
    """Freeze the parts of an earlier adapter that this run's settings do not name."""
    for name, layer in saved.lora_layers(model):
        if name in layers:
            for part in layer.adapter_layer_names:
                getattr(layer, part).requires_grad_(False)
    for name in whole:
        model.get_submodule(name).requires_grad_(False)
    unnamed = sorted({name.rpartition(".")[2] for name in layers | whole})
    if unnamed:
        notice(
            "adapter_partly_frozen",
            f"The adapter keeps what it learned in {', '.join(unnamed)}, but this run does not train that.",
        )
