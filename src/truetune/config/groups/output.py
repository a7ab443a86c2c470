"""Settings for what a run saves and shares."""

import math
from dataclasses import dataclass
from typing import Literal

from truetune.config.groups.part import Part
from truetune.core.fields import NonNegativeFloat, PositiveInt, setting

_SECONDS_BETWEEN_SAVES = 600  # without `save_steps`


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Part):
    """Output"""

    output_dir: str | None = setting(None, "The run's folder.", shown="under runs/", free=True, path="written")
    save_steps: NonNegativeFloat | None = setting(
        None,
        "Steps between checkpoints; below 1, a share of all steps. 0 saves only when stopped.",
        shown="every ten minutes, and at the end",
        free=True,
    )
    save_total_limit: PositiveInt | None = setting(
        None, "Checkpoints kept, besides the best.", shown="all with `save_steps`, else 2", free=True
    )
    report_to: tuple[Literal["wandb", "tensorboard", "mlflow", "none"], ...] = setting(
        (), "Trackers to log to.", free=True
    )
    run_name: str | None = setting(None, "The run's name in trackers.", shown="the folder's name", free=True)
    push_to_hub: bool = setting(False, "Upload the result to `hub_model_id`.", free=True)
    hub_model_id: str | None = setting(None, "The Hub repository, as `owner/name`.", free=True)
    hub_private_repo: bool = setting(True, "Create the repository as private.", free=True)

    def is_save_due(self, step: int, seconds: float) -> bool:
        """Return whether a checkpoint follows `step`, which ends so many seconds after the last one."""
        if self.save_steps is None:
            return seconds > _SECONDS_BETWEEN_SAVES
        return self.save_steps > 0 and step % self.save_steps == 0

    def steps_between_saves(self, step_seconds: float) -> float:
        """Return how often `is_save_due` holds, where every step takes so long. Infinite if it never does."""
        if self.save_steps is None:
            return _SECONDS_BETWEEN_SAVES // step_seconds + 1
        return self.save_steps or math.inf
