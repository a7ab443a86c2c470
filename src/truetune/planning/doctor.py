"""A report on this machine: versions, devices, and each fast path beside its reference. It needs no network."""

import platform
import shutil
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from truetune.errors import RunError
from truetune.kernels.config import KernelConfig, PassShapes
from truetune.kernels.cuda import why_no_triton
from truetune.kernels.screening.bench import Subject, screen
from truetune.kernels.screening.child import ChildScreening
from truetune.kernels.screening.verdicts import Screening
from truetune.model.precision import DTYPES, has_fast_bf16
from truetune.model.quantization import import_bitsandbytes, make_steady
from truetune.model.scorer import Scorer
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
    "mixtral": _GATED | {"num_local_experts": 4},
    "gpt2": {"vocab_size": 509},
    "glm": _GATED | {"pad_token_id": 0},
    "phi3": {"intermediate_size": 256, "hidden_act": "gelu", "partial_rotary_factor": 0.5, "pad_token_id": 0},
}
_BLOCK_OF_8B = {
    "vocab_size": 32768,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "initializer_range": 0.01,
}
_TIMED = PassShapes(longest=2048, pass_tokens=4096)


def machine(device: torch.device) -> list[tuple[str, str]]:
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
    if device.type == "cuda":
        lines.append(("Triton kernels", why_no_triton() or "can be built"))
    if torch.backends.mps.is_available():
        lines.append(("mps", "available"))
    return lines


def subjects(device: torch.device, compile: bool = False) -> list[Subject]:
    """List the models to try each fast path on: tiny ones of each kind, and on a GPU a timed block of a real size."""
    precisions = ["fp32"]
    if has_fast_bf16(device):
        precisions.append("bf16")
    elif device.type == "cuda":
        precisions.append("fp16")
    config = KernelConfig(compile=compile)
    found = []
    for precision in precisions:
        for name, options in _MODELS.items():
            if name.endswith("QLoRA") and not find_spec("bitsandbytes"):
                continue
            load = partial(_random_model, name, _SIZES | options, device, DTYPES[precision])
            found.append(Subject(f"{name}, {precision}", load, config))
    if device.type == "cuda":
        load = partial(_random_model, "llama with LoRA", _BLOCK_OF_8B, device, DTYPES[precisions[-1]])
        title = f"one block of Llama 8B with LoRA, {precisions[-1]}, {_TIMED.pass_tokens:,} tokens"
        found.append(Subject(title, load, KernelConfig(passes=_TIMED), _TIMED.pass_tokens, depth=1 / 32))
    return found


def screenings(device: torch.device, compile: bool = False) -> Iterator[Screening]:
    """Yield each subject's verdicts. On a GPU they are reached in a child process, which a fault may kill."""
    listed = subjects(device, compile)
    if device.type != "cuda":
        for subject in listed:
            yield Screening(subject.title, list(screen(subject)))
        return
    child = ChildScreening(listed)
    try:
        for number in child.as_they_end():
            if child.verdicts[number]:
                yield Screening(listed[number].title, child.verdicts[number])
    finally:
        child.cancel()
    if child.failure is not None:
        raise RunError(f"The fast paths could not all be tried: {child.failure}.")


def _random_model(name: str, sizes: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Scorer:
    torch.manual_seed(0)
    options = {"initializer_range": 0.05, "bos_token_id": 1, "eos_token_id": 2} | sizes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name.split()[0], **options))
    if name.endswith("QLoRA"):
        import_bitsandbytes()
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        with TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            model = type(model).from_pretrained(folder, quantization_config=config, device_map=device, dtype=dtype)
        make_steady(model, dtype)
    elif name.endswith("LoRA"):
        for weight in model.parameters():  # a frozen base is stored as it is computed
            weight.data = weight.data.to(dtype)
    if name.endswith("LoRA"):
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    return Scorer(model.to(device), device, dtype)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
