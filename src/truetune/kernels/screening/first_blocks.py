"""A run's model cut to its first blocks, as a subject to screen, and the key by which its result is remembered."""

import copy
import hashlib
import json
import shutil
from dataclasses import replace
from functools import partial

import torch
from transformers import PretrainedConfig

from truetune.config import RunConfig
from truetune.kernels.config import KernelConfig
from truetune.kernels.remembered import describe_code, describe_environment
from truetune.kernels.screening.bench import Subject
from truetune.model.layers.blocks import in_block
from truetune.model.loading import load_model, skeleton
from truetune.model.precision import DTYPES, storage_dtype
from truetune.model.scorer import Scorer
from truetune.model.spec import ModelSpec

_MOST_BLOCKS = 8
_FEWEST_TOKENS = 512
_MOST_TIMED_TOKENS = 8192


class FirstBlocks:
    """The embedding, the head, and as many blocks as it takes to have one of each kind: for most models, one."""

    def __init__(self, spec: ModelSpec, config: RunConfig, kernels: KernelConfig, device: torch.device) -> None:
        shapes = {name: weight.shape for name, weight in skeleton(spec).named_parameters()}
        self.whole_weights = sum(shape.numel() for shape in shapes.values())
        self._layers = getattr(spec.text_config, "num_hidden_layers", 1)
        self._blocks = _blocks_needed(spec.text_config, list(shapes), self._layers)
        self._device = device
        self._spec = replace(
            spec, config=_cut(spec.config, self._blocks), adapter=None, adapter_config={}, loaded=None, images=None
        )
        self._config = _for_loading(spec, config)
        # Sizes are rounded up, so that runs on other data share a result.
        tokens = _power_of_two(max(kernels.passes.pass_tokens, _FEWEST_TOKENS))
        longest = _power_of_two(max(kernels.passes.longest, _FEWEST_TOKENS))
        longest = min(longest, tokens, spec.position_limit or longest)
        self._kernels = KernelConfig(
            trains=kernels.trains,
            packing=kernels.packing,
            memory=replace(kernels.memory, checkpointed_layers=_MOST_BLOCKS),
            passes=replace(kernels.passes, longest=longest, pass_tokens=tokens),
        )

    def key(self) -> str:
        """Return a digest of the card's kind, the versions, the shapes and the settings that choose kernels."""
        shapes = json.loads(self._spec.config.to_json_string(use_diff=False))
        shapes.pop("_name_or_path", None)
        config = self._config
        settings = (
            self._spec.quantization,
            config.adapter,
            config.training.precision,
            storage_dtype(config),
            self._kernels,
        )
        parts = [
            _card(self._device),
            describe_code(),
            describe_environment(),
            shutil.which("gcc") or shutil.which("clang"),
            shapes,
            self._layers,
            repr(settings),
        ]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    def subject(self, memory_share: float = 1.0) -> Subject:
        """Return the blocks to screen. `memory_share` is how much of the card the child may take."""
        tokens = min(self._kernels.passes.pass_tokens, _MOST_TIMED_TOKENS)
        title = (
            f"{self._spec.config.model_type}, {self._blocks} of {self._layers} blocks, "
            f"{self._config.training.precision}, timed on {tokens:,} tokens, {_card(self._device)}"
        )
        load = partial(_load, self._spec, self._config, self._device, memory_share)
        return Subject(title, load, self._kernels, tokens, self._blocks / self._layers)


def _load(spec: ModelSpec, config: RunConfig, device: torch.device, memory_share: float) -> Scorer:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_per_process_memory_fraction(memory_share, device)
    model = load_model(spec, config, device, len(spec.tokenizer))
    return Scorer(model, device, DTYPES[config.training.precision or "fp32"])


def _for_loading(spec: ModelSpec, config: RunConfig) -> RunConfig:
    """Keep the settings that shape a block. Those that name a layer by its number may name one that is cut."""
    adapter = config.adapter
    lora_r = adapter.lora_r
    if spec.adapter and not config.trains:  # a new adapter stands in for the saved one
        lora_r = spec.adapter_config.get("r")
    return RunConfig(training=config.training).updated(
        objective=config.objective.objective,
        lora_r=lora_r,
        lora_dropout=adapter.lora_dropout,
        lora_target_modules=adapter.lora_target_modules,
        use_dora=adapter.use_dora,
    )


def _blocks_needed(text_config: PretrainedConfig, weight_names: list[str], layers: int) -> int:
    """Blocks differ in their weights, as dense ones and experts do, or in their type of attention."""
    weights: list[set[str]] = [set() for _ in range(layers)]
    for place in filter(None, map(in_block, weight_names)):
        if place.number < layers:
            weights[place.number].add(place.path)
    types = getattr(text_config, "layer_types", None) or [None] * layers
    kinds = list(zip(weights, types, strict=False))[:_MOST_BLOCKS]
    return 1 + max(kinds.index(kind) for kind in kinds)


def _cut(config: PretrainedConfig, blocks: int) -> PretrainedConfig:
    config = copy.deepcopy(config)
    text_config = config.get_text_config(decoder=True)
    layers = getattr(text_config, "num_hidden_layers", 1)
    for name, value in list(vars(text_config).items()):
        if "layer" in name and isinstance(value, list) and len(value) == layers:
            setattr(text_config, name, value[:blocks])
    text_config.num_hidden_layers = blocks
    return config


def _card(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return device.type


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
