"""Settings for where and how a run computes. They change speed and memory, not the update."""

from dataclasses import dataclass
from typing import Literal

from truetune.config.groups.part import Part
from truetune.core.fields import NonNegativeInt, PositiveInt, setting

CHECKPOINTING = ("gradient_checkpointing", "checkpointed_layers", "offload_checkpoints", "mlp_tile_tokens")


@dataclass(frozen=True, kw_only=True)
class LayoutSettings(Part):
    """Speed, memory and devices"""

    micro_batch_tokens: PositiveInt | None = setting(
        None, "Tokens a forward pass. A longer example runs alone.", shown="auto", free=True
    )
    gradient_checkpointing: bool | None = setting(
        None, "Recompute activations to save memory.", shown="auto", aliases=("activation_checkpointing",), free=True
    )
    checkpointed_layers: PositiveInt | None = setting(
        None, "Layers that are checkpointed.", shown="all if asked for; else as few as fit", free=True
    )
    offload_checkpoints: bool | None = setting(
        None, "Keep the checkpointed layers' inputs in host memory.", shown="auto", free=True
    )
    mlp_tile_tokens: NonNegativeInt | None = setting(
        None, "Run the MLP on this many tokens at a time. 0 runs it whole.", shown="auto", free=True
    )
    packing: bool = setting(True, "`false` forces the padded layout.", free=True)
    fast_paths: bool = setting(True, "`false` uses the reference implementation of every tuned kernel.", free=True)
    compile: bool | None = setting(
        None, "Compile the model's blocks.", shown="on a GPU, for long runs", aliases=("torch_compile",), free=True
    )
    tf32: bool | None = setting(None, "TF32 matrix products on NVIDIA GPUs.", shown="on unless fp32", free=True)
    fixed_shapes: bool = setting(False, "Give every micro-batch the same shapes. On for `neuron`.", free=True)
    device: str | None = setting(
        None, "`cpu`, `cuda`, `cuda:N`, `mps` or `neuron`.", shown="a GPU, else the CPU", free=True
    )
    nproc: PositiveInt | None = setting(
        None, "Workers on this machine; with Ray, in all.", shown="one for each GPU", free=True
    )
    fsdp: bool = setting(False, "Shard weights, gradients and optimizer state with FSDP2.", free=True)
    fsdp_shard_size: PositiveInt | None = setting(
        None, "Shard within groups of so many devices, and replicate across them.", shown="auto", free=True
    )
    fsdp_cpu_offload: bool = setting(False, "Keep FSDP2's shards in host memory.", free=True)
    tensor_parallel_size: PositiveInt = setting(1, "Devices that share each layer.", free=True)
    pipeline_parallel_size: PositiveInt = setting(1, "Stages that the layers are divided into.", free=True)
    context_parallel_size: PositiveInt = setting(1, "Devices that share the tokens of each sequence.", free=True)
    expert_parallel_size: PositiveInt = setting(
        1, "Devices that divide the experts among them. Turns on `fsdp`.", free=True
    )
    deepspeed: str | None = setting(None, "A DeepSpeed JSON config.", free=True, path="read")
    launcher: Literal["local", "ray"] = setting(
        "local", "`ray` places a run's workers on the cluster at `RAY_ADDRESS`.", free=True
    )
    max_restarts: NonNegativeInt = setting(0, "Restarts after a worker or machine is lost.", free=True)
    ddp_timeout: PositiveInt | None = setting(
        None, "Seconds that workers wait for a stuck one.", shown="1,800; 600 with `max_restarts`", free=True
    )
    gpu: str | None = setting(None, "For `truetune plan`: the GPU to plan for, as in `h100`.", free=True)

    @property
    def seconds_stalled(self) -> int:
        """How long no worker may make progress. Where a restart follows, giving up costs less."""
        if self.ddp_timeout is not None:
            return self.ddp_timeout
        return 600 if self.max_restarts else 1800
