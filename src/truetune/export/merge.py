"""An adapter folded into plain weights."""

import copy
import gc
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from truetune import console
from truetune.errors import InputError, first_line
from truetune.export.drift import Drift, measure_drift, predictions
from truetune.export.saved import SavedModel
from truetune.model.precision import DTYPES

_SHARE_OF_MEMORY = 0.7


@dataclass
class Merged:
    """A plain model, and what the model as trained predicted on the probe sequences."""

    model: Any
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
    device = "cuda" if (quantized_in_training or stored_quantized) and torch.cuda.is_available() else "cpu"
    model = saved.load(tokenizer, precision, device, weights="quantized")
    trained = predictions(model, probes)
    if not trained.exp().isfinite().all():
        raise InputError(f"{saved.name} predicts values that are not finite, so its weights are broken.")
    if quantized_in_training or stored_quantized:
        del model
        gc.collect()
        model = saved.load(
            tokenizer, precision, weights="dequantized" if dequantize or stored_quantized else "original"
        )
    return Merged(_fold_adapter(model) if saved.is_adapter else model.cpu(), probes, trained)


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
    model.to(DTYPES[dtype]).config.eos_token_id = model.generation_config.eos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    _name_one_stop_token(folder / "config.json")
    return drift


def _name_one_stop_token(file: Path) -> None:
    """Where there is one stop token, give it as a number: some readers of config.json take no list."""
    config = json.loads(file.read_text(encoding="utf-8"))
    if len(ids := config.get("eos_token_id") or ()) == 1:
        file.write_text(json.dumps(config | {"eos_token_id": ids[0]}, indent=2) + "\n", encoding="utf-8")


def _fold_adapter(adapted: Any) -> Any:
    # With tied weights, what is merged into the head would reach the embedding too, and the other way round.
    base = adapted.get_base_model()
    head, embedding = _innermost(base.get_output_embeddings()), _innermost(base.get_input_embeddings())
    tied = head.weight.data_ptr() == embedding.weight.data_ptr()
    if tied:
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    configs = base.config, base.config.get_text_config()
    declared_tied = tied or any(getattr(config, "tie_word_embeddings", False) for config in configs)
    try:
        model = adapted.merge_and_unload(safe_merge=True)
    except (ValueError, AttributeError, NotImplementedError) as error:
        raise InputError(f"This adapter cannot be merged: {first_line(error)}") from None
    if declared_tied:
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        if equal := torch.equal(head.weight, embedding.weight):
            head.weight = embedding.weight
        else:
            console.notice("The adapter changes the head and the embedding differently, so they are no longer tied.")
        for config in configs:
            config.tie_word_embeddings = equal
    return model.eval()


def _innermost(module: Any) -> Any:
    """The plain layer inside peft's wrappers."""
    children = dict(module.named_children())
    for name in ("token_adapter", "original_module", "base_layer"):
        if name in children:
            return _innermost(children[name])
    return module


def _working_precision(saved: SavedModel) -> str:
    """fp32, so that weights are rounded once, unless the model is too large for that."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        shell = AutoModelForCausalLM.from_config(
            copy.deepcopy(saved.source.config), trust_remote_code=saved.settings.trust_remote_code
        )
    needed, free = 4 * shell.num_parameters(), psutil.virtual_memory().available
    if needed < free * _SHARE_OF_MEMORY:
        return "fp32"
    console.notice(f"Working in bf16: fp32 weights need {needed / 2**30:.0f} GiB, and {free / 2**30:.0f} GiB are free.")
    return "bf16"
