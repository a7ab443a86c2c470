"""How many processes a layout takes, and which layouts cannot work. No weights are read."""

import copy
import math
import sys
from dataclasses import dataclass
from typing import Any

import torch

from truetune import console
from truetune.config import Settings, combinations
from truetune.config.resolved import resolve
from truetune.config.rules import Fact, Known
from truetune.distributed.deepspeed_config import read_zero_config
from truetune.errors import InputError

_GROUPING = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")
_INSTEAD = "Use fsdp, which shards any model."


@dataclass(frozen=True)
class ParallelConfig:
    device: str = "auto"
    fsdp: bool = False
    fsdp_cpu_offload: bool = False
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    context_parallel_size: int = 1
    expert_parallel_size: int = 1
    deepspeed: str = ""

    @property
    def group_size(self) -> int:
        """The ranks that work on one example together."""
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.context_parallel_size


def group_size(settings: Settings) -> int:
    return resolve(ParallelConfig, settings).group_size


def fewest_processes(settings: Settings) -> int:
    return math.lcm(group_size(settings), settings.expert_parallel_size)


def process_count(settings: Settings) -> int:
    """Workers to start on this machine."""
    count = settings.nproc or _gpu_count(settings) or fewest_processes(settings)
    if count > 1 and sys.platform == "win32":
        if needs := settings.changed(*_GROUPING, "expert_parallel_size"):
            raise InputError(f"{needs[0]} needs several workers, which truetune cannot start on Windows. Use WSL.")
        console.notice(f"One process is used, not {count}: truetune cannot start workers on Windows. It can in WSL.")
        return 1
    return count


def check_machine(settings: Settings, processes: int) -> None:
    """Refuse more local workers than there are devices for."""
    device = str(settings.device).lower()
    if processes > 1 and device.startswith(("cuda:", "mps")):
        raise InputError(f"device {device} is one device, for one process. Leave device out, or set nproc to 1.")
    if 0 < (gpus := _gpu_count(settings)) < processes:
        raise InputError(f"nproc is {processes}, but there are {gpus} GPUs. Lower it, or use --device cpu.")


def check_layout(settings: Settings, processes: int, config: Any = None, dora: bool = False) -> None:
    combinations.check(settings.to_config(), _known(config, dora))
    if reason := why_refused(settings, config, processes, dora):
        raise InputError(reason)
    if settings.deepspeed:
        read_zero_config(settings.deepspeed)


def _known(config: Any, dora: bool) -> Known:
    return {Fact.STORED_QUANTIZED: bool(getattr(config, "quantization_config", None)), Fact.DORA_ADAPTER: dora}


def why_refused(settings: Settings, config: Any, processes: int, dora: bool = False) -> str | None:
    """Why this layout cannot run on so many processes, and one that can. With no config, the model is not judged."""
    if refusal := combinations.refusal(settings.to_config(), _known(config, dora)):
        return str(refusal)
    tensor, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
    dividing = settings.changed("tensor_parallel_size", "pipeline_parallel_size")
    grouping, together, context = settings.changed(*_GROUPING), group_size(settings), settings.context_parallel_size
    experts = settings.expert_parallel_size
    if processes % together:
        return (
            f"{' x '.join(grouping)} is {together}, which does not divide the number of processes, {processes}. "
            f"Use a multiple of {together}, as in --nproc {together}."
        )
    if processes % experts:
        return (
            f"expert_parallel_size is {experts}, which does not divide the number of processes, {processes}. "
            f"Use a multiple of it, as in --nproc {fewest_processes(settings)}."
        )
    if config is None or not (grouping or experts > 1):
        return None
    if dividing and config.get_text_config(decoder=True) is not config:
        return f"{dividing[0]} is for models of text alone, and {config.model_type} is multimodal. {_INSTEAD}"
    from truetune.distributed import context_parallel, expert_parallel, pipeline_parallel, tensor_parallel

    if context > 1 and (reason := context_parallel.why_not(config, context * tensor)):
        return refusal_of_context(context, config, reason)
    if experts > 1 and (reason := expert_parallel.why_not(_skeleton(config, settings), experts)):
        return f"expert_parallel_size {experts} cannot be used with this {config.model_type}: {reason}. {_INSTEAD}"
    if stages > 1 and (reason := pipeline_parallel.why_not(config, stages)):
        return f"pipeline_parallel_size {stages} cannot be used with this {config.model_type}: {reason}. {_INSTEAD}"
    if tensor > 1 and (reason := tensor_parallel.why_not(_skeleton(config, settings), tensor)):
        return f"tensor_parallel_size {tensor} cannot be used with this {config.model_type}: {reason}. {_INSTEAD}"
    return None


def refusal_of_context(size: int, config: Any, reason: str) -> str:
    return (
        f"context_parallel_size {size} cannot be used with this {config.model_type}: {reason}. "
        "Use fsdp with gradient_checkpointing, or a lower max_length."
    )


def _gpu_count(settings: Settings) -> int:
    device = str(settings.device or "auto").lower()
    return torch.cuda.device_count() if device in ("auto", "cuda") else 0


def _skeleton(config: Any, settings: Settings) -> Any:
    from truetune.model.capabilities import model_class

    with torch.device("meta"):
        return model_class(config).from_config(copy.deepcopy(config), trust_remote_code=settings.trust_remote_code)
