"""The table that a run prints before its first step, and keeps for its report."""

from truetune.model.checkpointing import CheckpointConfig
from truetune.model.quantization import base_bits
from truetune.runs.setup import RunSetup
from truetune.training.trainer import Trainer


def summarize(setup: RunSetup, trainer: Trainer) -> list[tuple[str, str]]:
    """Return the table's lines, each a label and its text."""
    config = setup.config
    model = config.model.name
    if config.model.from_scratch:
        model += " (new weights)"
    lines = [
        ("model", model),
        ("parameters", _parameters(setup, trainer)),
        ("objective", f"your own loss, {setup.loss.identity}" if setup.loss else setup.data.objective),
        *setup.data.summary.lines(),
    ]
    if setup.task:
        lines += setup.task.lines()
    if setup.data.eval:
        lines.append(("evaluation", f"{len(setup.data.eval):,} held-out examples"))
    lines.append(("benchmarks", ", ".join(config.evaluation.eval_tasks)))
    if config.trains:
        lines.append(("steps", _steps(setup)))
    lines += [
        ("device", trainer.engine.world.describe()),
        ("precision", str(config.training.precision)),
        ("layout", _layout(setup, trainer)),
        ("fast paths", ", ".join(trainer.engine.scorer.plan.fast_paths)),
    ]
    return [(label, text) for label, text in lines if text]


def _parameters(setup: RunSetup, trainer: Trainer) -> str:
    trained, total = trainer.engine.parameter_counts
    if not setup.config.trains:
        return f"{total:,}"
    adapter = setup.config.adapter
    if adapter.lora_r:
        method = f"LoRA rank {adapter.lora_r}"
    elif adapter.freezes:
        method = "chosen weights"
    else:
        method = "all weights"
    bits = base_bits(setup.spec)
    if bits:
        method += f", {bits}-bit base"
    if setup.spec.qat:
        method += f", rounded as {setup.spec.qat}"
    return f"{trained:,} trained of {total:,} ({method})"


def _steps(setup: RunSetup) -> str:
    training = setup.config.training
    return (
        f"{setup.plan.total_steps:,} of {training.step_size}; {training.optim}, "
        f"{training.lr_scheduler_type} from {training.learning_rate:g} after {training.warmup_steps} warm-up"
    )


def _layout(setup: RunSetup, trainer: Trainer) -> str:
    layers = getattr(setup.spec.text_config, "num_hidden_layers", 0)
    parts = [
        "packed" if trainer.engine.scorer.packing.packed else "padded",
        f"{trainer.config.layout.micro_batch_tokens:,} tokens a pass",
        *CheckpointConfig.of(setup.config.layout).in_effect(trainer.engine.scorer.base).describe(layers),
    ]
    return ", ".join(parts)
