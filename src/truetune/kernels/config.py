"""What the start-up check and the choice of kernels need to know of a run."""

import sys
from dataclasses import dataclass

from truetune.config import RunConfig
from truetune.core.batch import Fixed
from truetune.model.checkpointing import CheckpointConfig


@dataclass(frozen=True)
class PassShapes:
    """The passes that a run will make. With the defaults, only short sequences are checked."""

    longest: int = 0  # tokens in the longest sequence
    pass_tokens: int = 0  # in the largest micro-batch, on one rank
    dropout: bool = False  # whether the objective trains with it
    packed_shape: Fixed | None = None  # with `fixed_shapes`: the one shape of packed batches
    padded_shape: Fixed | None = None  # and that of padded ones


@dataclass(frozen=True)
class KernelConfig:
    """The settings that bear on kernels."""

    model: str = "The model"
    trains: bool = True
    packing: bool = True
    fast_paths: bool = True
    compile: bool = False
    tf32: bool = False
    fixed_shapes: bool = False
    max_length: int = sys.maxsize
    router_aux_loss_coef: float | None = None  # None: the model's own
    whole_examples: bool = False  # something counts each example's tokens, so examples must share none
    memory: CheckpointConfig = CheckpointConfig()
    passes: PassShapes = PassShapes()
    rejected: tuple[str, ...] = ()  # the fast paths that failed their screening

    @classmethod
    def of(cls, config: RunConfig, passes: PassShapes) -> "KernelConfig":
        layout = config.layout
        tf32 = layout.tf32
        if tf32 is None:
            tf32 = config.training.precision != "fp32"
        adds_noise = bool(config.training.neftune_noise_alpha) and passes.dropout
        counts_loads = bool(config.objective.router_bias_update_rate)
        return cls(
            model=config.model.name,
            trains=config.trains,
            packing=layout.packing,
            fast_paths=layout.fast_paths and not layout.fixed_shapes,  # tuned kernels follow each batch's own segments
            compile=bool(layout.compile),
            tf32=tf32,
            fixed_shapes=layout.fixed_shapes,
            max_length=config.data.max_length or sys.maxsize,
            router_aux_loss_coef=config.objective.router_aux_loss_coef,
            whole_examples=config.trains and (adds_noise or counts_loads),
            memory=CheckpointConfig.of(config.layout),
            passes=passes,
        )
