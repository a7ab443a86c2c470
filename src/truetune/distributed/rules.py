"""How many processes a layout takes, and which layouts a model or a machine cannot have. No weights are read.

What depends on the settings alone is in the table of what combines.
"""

import math
import sys
from functools import partial
from typing import TYPE_CHECKING

import torch

from truetune.config import LayoutSettings, RunConfig, combinations
from truetune.config.rules import Fact, Known
from truetune.distributed.deepspeed_config import read_zero_config
from truetune.errors import InputError
from truetune.notices import Notice, notice

if TYPE_CHECKING:  # a launcher does without transformers, and so starts its workers sooner
    from transformers import PretrainedConfig

_GROUPING = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")
_USE_FSDP = "Use `fsdp`, which shards any model."
_FOR_LONG_SEQUENCES = "Use `fsdp` with `gradient_checkpointing`, or a lower `max_length`."


def group_size(layout: LayoutSettings) -> int:
    """Return the number of ranks that work on one example together."""
    return layout.tensor_parallel_size * layout.pipeline_parallel_size * layout.context_parallel_size


def fewest_processes(layout: LayoutSettings) -> int:
    """Return the smallest number of processes that the layout can run on."""
    return math.lcm(group_size(layout), layout.expert_parallel_size, _replica_size(layout))


def _replica_size(layout: LayoutSettings) -> int:
    """Return the number of ranks that hold one copy of the model under hybrid sharding, and else 1."""
    if layout.fsdp_shard_size is None:
        return 1
    return layout.fsdp_shard_size * layout.tensor_parallel_size * layout.pipeline_parallel_size


def process_count(layout: LayoutSettings) -> int:
    """Return the number of workers to start on this machine."""
    count = layout.nproc or gpu_count(layout) or fewest_processes(layout)
    if count == 1 or sys.platform != "win32":
        return count
    dividing = layout.changed(*_GROUPING, "expert_parallel_size", "fsdp_shard_size")
    if dividing:
        text = f"{dividing[0]} needs several workers, which truetune cannot start on Windows. Use WSL."
        raise InputError(text, settings=dividing[:1])
    text = f"One process is used, not {count}: truetune cannot start workers on Windows. It can in WSL."
    notice("one_process_on_windows", text, settings=["nproc"])
    return 1


def check_machine(layout: LayoutSettings, processes: int) -> None:
    """Refuse more local workers than there are devices for."""
    device = str(layout.device).lower()
    if processes > 1 and device.startswith(("cuda:", "mps")):
        text = f"device {device} is one device, for one process."
        raise InputError(text, remedy="Leave `device` out, or set `nproc=1`.")
    gpus = gpu_count(layout)
    if 0 < gpus < processes:
        text = f"nproc is {processes}, but there are {gpus} GPUs."
        raise InputError(text, remedy="Lower `nproc`, or use `device=cpu`.")


def check_layout(
    config: RunConfig, processes: int, model: "PretrainedConfig | None" = None, dora: bool = False
) -> None:
    """Raise what `why_refused` gives, and refuse a DeepSpeed config that cannot be read."""
    refusal = why_refused(config, model, processes, dora)
    if refusal:
        raise InputError.from_notice(refusal)
    if config.layout.deepspeed:
        read_zero_config(config.layout.deepspeed)


def why_refused(
    config: RunConfig, model: "PretrainedConfig | None", processes: int, dora: bool = False
) -> Notice | None:
    """Say why this run cannot take place on so many processes, and what can. Without `model`, that is not judged."""
    known: Known = {Fact.DORA_ADAPTER: dora}
    if model is not None:
        from truetune.model.facts import architecture_facts

        known = {**known, **architecture_facts(model, config.model.trust_remote_code)}
    refusal = combinations.refusal(config, known) or _why_not_on(config.layout, processes)
    if refusal is None and model is not None:
        return _why_not_with(model, config)
    return refusal


def refusal_of(setting: str, size: int, model: "PretrainedConfig", reason: str) -> Notice:
    """Word why this model cannot be divided as `setting` asks."""
    text = f"{setting} {size} cannot be used with this {model.model_type}: {reason}."
    if setting == "context_parallel_size":
        remedy = _FOR_LONG_SEQUENCES
    else:
        remedy = _USE_FSDP
    return Notice("layout_refused", text, (setting,), remedy)


def _why_not_on(layout: LayoutSettings, processes: int) -> Notice | None:
    if layout.fsdp_shard_size and layout.fsdp_shard_size % layout.expert_parallel_size:
        text = (
            f"expert_parallel_size is {layout.expert_parallel_size}, which does not divide fsdp_shard_size, "
            f"{layout.fsdp_shard_size}: each replica holds all the experts."
        )
        remedy = f"Use a multiple, as in `fsdp_shard_size={layout.expert_parallel_size}`."
        return Notice("layout_refused", text, ("fsdp_shard_size", "expert_parallel_size"), remedy)
    divisors = {
        tuple(layout.changed("fsdp_shard_size", *_GROUPING[:2])): _replica_size(layout),
        tuple(layout.changed(*_GROUPING)): group_size(layout),
        ("expert_parallel_size",): layout.expert_parallel_size,
    }
    for settings, size in divisors.items():
        if processes % size:
            text = f"{' x '.join(settings)} is {size}, which does not divide the number of processes, {processes}."
            remedy = f"Use a multiple of {size}, as in `nproc={fewest_processes(layout)}`."
            return Notice("layout_refused", text, settings, remedy)
    return None


def _why_not_with(model: "PretrainedConfig", config: RunConfig) -> Notice | None:
    layout = config.layout
    if fewest_processes(layout) == 1:
        return None
    from truetune.distributed import context_parallel, expert_parallel, pipeline_parallel, tensor_parallel
    from truetune.model.facts import without_weights

    skeleton = partial(without_weights, model, config.model.trust_remote_code)
    why_not = {
        "context_parallel_size": lambda size: context_parallel.why_not(model, size * layout.tensor_parallel_size),
        "expert_parallel_size": lambda size: expert_parallel.why_not(skeleton(), size),
        "pipeline_parallel_size": lambda size: pipeline_parallel.why_not(model, size),
        "tensor_parallel_size": lambda size: tensor_parallel.why_not(skeleton(), size),
    }
    for setting in layout.changed(*why_not):
        size = config.value(setting)
        reason = why_not[setting](size)
        if reason:
            return refusal_of(setting, size, model, reason)
    return None


def gpu_count(layout: LayoutSettings) -> int:
    """Return the number of this machine's GPUs that `device` allows."""
    if str(layout.device or "auto").lower() in ("auto", "cuda"):
        return torch.cuda.device_count()
    return 0
