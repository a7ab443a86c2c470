"""A report on this machine: versions, devices, and each fast path beside its reference. It needs no network."""

import platform
import shutil
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from truetune.kernels.config import KernelConfig
from truetune.kernels.selection import fast_paths_for
from truetune.kernels.startup_check import build_plan
from truetune.kernels.trials import Candidate, Installation, Trials, own_forward
from truetune.model.precision import DTYPES, has_fast_bf16
from truetune.model.quantization import import_bitsandbytes, make_steady
from truetune.model.scorer import Scorer
from truetune.notices import recorded_notices
from truetune.planning.hardware import gibibytes
from truetune.version import __version__

_PACKAGES = ("torch", "transformers", "peft", "tokenizers", "bitsandbytes", "deepspeed", "datasets", "gradio", "triton")
_SIZES = {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_GATED = {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 32}
# Between them, these reach every kernel.
_MODELS: dict[str, dict[str, Any]] = {
    "llama": _GATED,
    "llama with LoRA": _GATED,
    "llama with QLoRA": _GATED,
    "gemma2": _GATED | {"sliding_window": 6, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gpt2": {"vocab_size": 509},
    "glm": _GATED | {"pad_token_id": 0},
    "phi3": {"intermediate_size": 256, "hidden_act": "gelu", "partial_rotary_factor": 0.5, "pad_token_id": 0},
}


def machine() -> list[tuple[str, str]]:
    """Return the versions and the devices, as labelled lines."""
    cpu = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    lines = [
        ("truetune", __version__),
        ("python", platform.python_version()),
        ("system", f"{platform.system()} {platform.release()}"),
        *((package, _version(package)) for package in _PACKAGES),
        ("C compiler", next((name for name in ("cc", "gcc", "clang") if shutil.which(name)), "none")),
        ("cpu", f"{cpu}, {gibibytes(psutil.virtual_memory().total)}"),
    ]
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        details = f"sm_{card.major}{card.minor}, {gibibytes(card.total_memory)}, CUDA {torch.version.cuda}"
        lines.append((f"cuda:{index}", f"{card.name}, {details}"))
    if torch.backends.mps.is_available():
        lines.append(("mps", "available"))
    return lines


def trials(device: torch.device, compile: bool = False) -> Iterator[tuple[str, str, str | None]]:
    """Try each fast path on tiny models. Yields the model and precision, the path, and any mismatch."""
    precisions = ["fp32"]
    if has_fast_bf16(device):
        precisions.append("bf16")
    elif device.type == "cuda":
        precisions.append("fp16")
    for precision in precisions:
        for name in _MODELS:
            if name.endswith("QLoRA") and not find_spec("bitsandbytes"):
                continue
            scorer = Scorer(_tiny_model(name, device, DTYPES[precision]).to(device), device, DTYPES[precision])
            for path, mismatch in _try_each_path(scorer, KernelConfig(compile=compile)):
                yield f"{name}, {precision}", path, mismatch


def _try_each_path(scorer: Scorer, config: KernelConfig) -> Iterator[tuple[str, str | None]]:
    with recorded_notices() as notices:
        layout = build_plan(scorer, KernelConfig(fast_paths=False))
    if layout.packing.packed and layout.transform is not None:
        yield "packed batches", None
    else:
        yield "packed batches", " ".join(map(str, notices))

    comparison = Trials(scorer, config, own_forward(layout), Installation(scorer))
    comparison.calibrate()
    kept = Candidate(layout)
    for path in fast_paths_for(scorer, config):
        candidate = replace(kept, paths=(*kept.paths, path))
        mismatch = comparison.mismatch(candidate)
        if mismatch is None:
            kept = candidate
        yield path.name, mismatch


def _tiny_model(name: str, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    torch.manual_seed(0)
    options = _SIZES | _MODELS[name] | {"initializer_range": 0.05, "bos_token_id": 1, "eos_token_id": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name.split()[0], **options))
    if not name.endswith("LoRA"):
        return model
    if name.endswith("QLoRA"):
        import_bitsandbytes()
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        with TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            model = type(model).from_pretrained(folder, quantization_config=config, device_map=device, dtype=dtype)
        make_steady(model, dtype)
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
