"""Fits the micro-batch to the device."""

from dataclasses import replace

from truetune.parallel.world import World
from truetune.run.job import Job
from truetune.settings import Settings


def fit_to_device(job: Job, world: World) -> Settings:
    tokens = job.settings.micro_batch_tokens or (1024 if world.device.type == "cpu" else 8192)
    return replace(
        job.settings, micro_batch_tokens=tokens, gradient_checkpointing=bool(job.settings.gradient_checkpointing)
    )
