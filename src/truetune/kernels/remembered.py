"""A start-up check that found nothing wrong is remembered, for the same weights, code, settings and machine.

One that left anything out is not, so its notices are always those of a check that has just run.
"""

import hashlib
import json
import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import nn

from truetune import files
from truetune.config import RunConfig
from truetune.kernels.config import KernelConfig, PassShapes
from truetune.kernels.fast_path import FastPath
from truetune.kernels.findings import Findings
from truetune.model.layers.balance import Balance
from truetune.model.layers.heads import LogitTransform
from truetune.model.scorer import Scorer
from truetune.model.spec import ModelSpec
from truetune.model.weights.downloads import ADAPTER, weight_files

FORMAT_VERSION = 1
_PACKAGE = Path(__file__).parents[1]
# The start of the names of variables by which libraries choose their kernels.
_VARIABLES = (
    *("ATEN_", "BNB_", "CC", "CUBLAS", "CUDA", "CUDNN", "DNNL_", "FLA_", "MKL_", "NVIDIA_", "OMP_", "ONEDNN_"),
    *("LD_", "PYTORCH_", "TORCH_", "TORCHDYNAMO", "TRITON_", "TRUETUNE_CFLAGS", "USE_HUB_KERNELS"),
)


def weights_identity(spec: ModelSpec, config: RunConfig, rank: int, ranks: int) -> str | None:
    """Return what changes with the weights that this rank holds, or None if no file can vouch for them.

    A file is known by its place, size and times, so one that is written to or replaced is checked again.
    """
    if spec.loaded is not None or spec.trust_remote_code:  # an object, or code, that may have been changed
        return None
    weights = []
    if not spec.from_scratch:
        weights += weight_files(spec.base, spec.revision, download=False)
    if spec.adapter:
        weights += weight_files(spec.adapter, spec.adapter_revision, ADAPTER, download=False)
    if not weights and not spec.from_scratch:
        return None
    stamps = []
    for file in weights:
        status = file.stat()
        stamps.append((str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    layout = replace(config.layout, micro_batch_tokens=None)
    settings = (config.model, config.adapter, config.training.seed, layout)
    return repr((stamps, spec.adapter_config, spec.quantization, settings, rank, ranks))


class CheckRecord:
    """The file in which one check's result is kept."""

    def __init__(self, identity: str, scorer: Scorer, config: KernelConfig, paths: Sequence[FastPath]) -> None:
        """`identity` stands for the values of the weights, and for how they are divided among ranks."""
        self._passes = config.passes
        any_size = replace(config, model="", max_length=0, passes=PassShapes(dropout=config.passes.dropout))
        key = {
            "version": FORMAT_VERSION,
            "weights": identity,
            "model": _describe_model(scorer),
            "settings": repr(any_size),
            "paths": [path.name for path in paths],
            "code": describe_code(scorer.model),
            "machine": _describe_machine(scorer.device),
        }
        name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
        self._file = files.cache_dir() / "checks" / f"{name}.json"

    def read(self) -> Findings | None:
        """Return what the check found, if it has passed at these sizes or larger ones."""
        try:
            stored = json.loads(self._file.read_bytes())
            if stored["longest"] < self._passes.longest or stored["pass_tokens"] < self._passes.pass_tokens:
                return None
            transform = stored["transform"] and LogitTransform(**stored["transform"])
            balance = stored["balance"] and Balance(**stored["balance"])
            return Findings(transform, balance, stored["lacks_balance"])
        except (OSError, ValueError, KeyError, TypeError):  # no record, or a damaged one
            return None

    def write(self, findings: Findings) -> None:
        transform = findings.transform
        balance = findings.balance
        stored = {
            "longest": self._passes.longest,
            "pass_tokens": self._passes.pass_tokens,
            "transform": transform and asdict(transform),
            "balance": balance and {"coefficient": balance.coefficient, "top_k": balance.top_k},
            "lacks_balance": findings.lacks_balance,
        }
        with suppress(OSError):  # a cache that cannot be written only costs time
            files.write_text(self._file, json.dumps(stored))


def _describe_model(scorer: Scorer) -> list[str]:
    """Describe the model as it is built: its config, its modules, and which weights train in which type."""
    lines = [str(scorer.dtype), scorer.plan.padded_attention, scorer.base.config.to_json_string(use_diff=False)]
    for name, module in scorer.model.named_modules():
        lines.append(f"{name} {type(module).__qualname__} {module.extra_repr()}")
    for name, weight in scorer.model.named_parameters():
        lines.append(f"{name} {tuple(weight.shape)} {weight.dtype} {weight.requires_grad}")
    return lines


def describe_code(model: nn.Module | None = None) -> list[str]:
    """Describe truetune's source, that of the model's modules, and the installed packages."""
    sources = {path for pattern in ("*.py", "*.c", "*.h") for path in _PACKAGE.rglob(pattern)}
    lines = [sys.version]
    modules = [] if model is None else model.modules()
    for kind in {type(module) for module in modules}:
        # Another library may have put its own `forward` on the class.
        forward_module = getattr(kind.forward, "__module__", "")
        lines.append(f"{kind.__module__}.{kind.__qualname__} {forward_module}")
        for name in kind.__module__, forward_module:
            file = getattr(sys.modules.get(name), "__file__", None)
            if file and Path(file).is_file():
                sources.add(Path(file))
    lines += [f"{path} {files.checksum(path)}" for path in sources]
    for folder in sys.path:
        lines += [installed.name for installed in Path(folder).glob("*.dist-info")]
    return sorted(lines)


def _describe_machine(device: torch.device) -> list[str]:
    lines = [*platform.uname(), torch.backends.cpu.get_cpu_capability(), str(torch.get_num_threads())]
    lines += describe_environment()
    if device.type == "cuda":
        lines.append(str(torch.cuda.get_device_properties(device)))  # with the card's UUID
    return lines


def describe_environment() -> list[str]:
    """Describe the GPU's driver, and the variables by which libraries choose their kernels."""
    names = [name for name in os.environ if name.startswith(_VARIABLES) and name != "CUDA_VISIBLE_DEVICES"]
    lines = sorted(f"{name}={os.environ[name]}" for name in names)
    with suppress(OSError):
        lines.append(Path("/proc/driver/nvidia/version").read_text())
    return lines
