"""Settings for the text that a model writes."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Gt, Le

from truetune.config.groups.part import Part
from truetune.core.fields import NonNegativeFloat, NonNegativeInt, PositiveInt, setting


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(Part):
    """Sampling"""

    num_generations: PositiveInt | None = setting(None, "Completions of each prompt.", shown="1; 8 for grpo")
    max_completion_length: PositiveInt | None = setting(
        None, "Longest completion, in tokens.", shown="512", aliases=("max_new_tokens",)
    )
    temperature: NonNegativeFloat | None = setting(
        None, "0 takes the likeliest token.", shown="1; 0 for generate and eval"
    )
    top_p: Annotated[float, Gt(0), Le(1)] | None = setting(
        None, "Sample among the likeliest tokens, up to this share.", shown="1"
    )
    top_k: NonNegativeInt | None = setting(None, "Sample among this many tokens. 0 is all.", shown="0")
    max_num_seqs: PositiveInt | None = setting(
        None, "Completions that a device writes at once.", shown="256 on a GPU, else 64", free=True
    )
    output_file: str | None = setting(None, "Where `truetune generate` writes its lines.", free=True, path="written")
