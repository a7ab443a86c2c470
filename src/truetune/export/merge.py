"""An adapter folded into plain weights."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import GenerationConfig

from truetune import console
from truetune.distributed.world import choose_device
from truetune.errors import InputError
from truetune.export.drift import Drift, measure_drift, predictions
from truetune.model.loading import skeleton
from truetune.model.precision import DTYPES
from truetune.model.source import ModelSource
from truetune.model.stop_tokens import add_to_model_config, stop_token_ids
from truetune.runs.saved_model import SavedModel
from truetune.runs.saving import copy_processor

_SHARE_OF_MEMORY = 0.7


@dataclass
class Merged:
    """A plain model, and what the model as trained predicted on the probe sequences."""

    model: Any
    source: ModelSource
    probes: list[list[int]]
    trained: torch.Tensor

    def drift(self) -> Drift:
        return measure_drift(self.trained, predictions(self.model, self.probes))


def merge(saved: SavedModel, tokenizer: Any, probes: list[list[int]], dequantize: bool) -> Merged:
    precision = _working_precision(saved)
    quantized_in_training = saved.is_adapter and saved.settings.quantized
    stored_quantized = getattr(saved.source.config, "quantization_config", None) is not None
    if dequantize and not (quantized_in_training or stored_quantized):
        raise InputError(f"dequantize has no effect: {saved.name} was not trained on quantised weights.")
    device = choose_device(None if quantized_in_training or stored_quantized else "cpu", mps=False).type
    model = saved.load(tokenizer, precision, device, weights="quantized")
    trained = predictions(model, probes)
    if trained.isnan().any():
        raise InputError(f"{saved.name} predicts values that are not finite, so its weights are broken.")
    if quantized_in_training or stored_quantized:
        del model
        gc.collect()
        model = saved.load(
            tokenizer, precision, weights="dequantized" if dequantize or stored_quantized else "original"
        )
    if saved.is_adapter:
        from truetune.model.lora.saved import merge_adapter  # peft is slow to import

        model = merge_adapter(model)
    return Merged(model.eval(), saved.source, probes, trained)


def default_dtype(saved: SavedModel) -> str:
    """The type that the model is stored in; fp32 if an adapter was trained in it, or small updates would be lost."""
    stored = next((name for name, dtype in DTYPES.items() if dtype == saved.source.config.dtype), "fp32")
    return "fp32" if saved.is_adapter and saved.settings.precision == "fp32" else stored


def save_safetensors(merged: Merged, tokenizer: Any, folder: Path, dtype: str) -> Drift:
    """Write a folder that `from_pretrained` loads. The drift includes the rounding to `dtype`."""
    model = merged.model
    for name, parameter in model.named_parameters():
        parameter.data.copy_(parameter.data.to(DTYPES[dtype]))
        if dtype == "fp16" and not parameter.isfinite().all():
            raise InputError(f"{name} has values beyond the range of fp16. Use --dtype bf16 or fp32.")
    drift = merged.drift()
    save_model(model.to(DTYPES[dtype]), folder)
    tokenizer.save_pretrained(folder)
    copy_processor(merged.source, folder)
    return drift


def save_model(model: Any, folder: Path) -> None:
    """With the stop tokens in config.json as well, which is all that some programs read."""
    generation = model.generation_config
    add_to_model_config(model, stop_token_ids(generation))
    model.generation_config = GenerationConfig()  # transformers refuses to save some settings that it loads
    model.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")
    model.generation_config = generation


def _working_precision(saved: SavedModel) -> str:
    """fp32, so that weights are rounded once, unless the model is too large for that."""
    needed, free = 4 * skeleton(saved.source, saved.settings).num_parameters(), psutil.virtual_memory().available
    if needed < free * _SHARE_OF_MEMORY:
        return "fp32"
    console.notice(f"Working in bf16: fp32 weights need {needed / 2**30:.0f} GiB, and {free / 2**30:.0f} GiB are free.")
    return "bf16"
