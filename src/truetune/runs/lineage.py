"""What a `model` that is itself a run brings with it."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from truetune import console
from truetune.config import Settings
from truetune.config.defaults import for_objective
from truetune.config.groups.objective import DECLARED
from truetune.errors import InputError
from truetune.objectives import OBJECTIVES
from truetune.runs.folder import METRICS, RunFolder

if TYPE_CHECKING:
    from truetune.runs.setup import RunSetup

CHECKPOINT_MODEL = "model"  # within a checkpoint, once someone has asked for it as a model
QUANTIZATION = ("load_in_4bit", "load_in_8bit", "quantize_experts", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")


def settings_behind(model: str | Path | None) -> Settings | None:
    return run.settings() if (run := run_behind(model)) else None


def run_behind(model: str | Path | None) -> RunFolder | None:
    """The run whose result or checkpoint this is. Its settings count even where its state is gone."""
    folder = Path(str(model)).absolute()
    if folder.name == CHECKPOINT_MODEL and is_checkpoint(folder.parent):
        folder = folder.parents[2]
    run = RunFolder(folder)
    return run if run.exists() or all((folder / name).is_file() for name in ("run.yaml", METRICS)) else None


def trained_system_prompt(earlier: Settings | None) -> str | None:
    """The `system_prompt` that a run gave all its sources, which its result expects to see."""
    if earlier is None or earlier.objective == "pretrain":
        return None
    given = {earlier.system_prompt if each.system_prompt is None else each.system_prompt for each in earlier.data}
    if len(given) > 1:
        console.notice("The run's sources had different values of system_prompt, so no chat is given one by default.")
    elif prompt := next(iter(given), None):
        console.notice(f"A chat with no system message gets the run's system_prompt: {prompt!r:.80}")
        return prompt
    return None


def is_checkpoint(path: Path) -> bool:
    folder = path.absolute()
    run = RunFolder(folder.parent.parent)
    return folder.parent.name == "checkpoints" and run.exists() and folder in run.checkpoints()


def as_trained(settings: Settings) -> Settings:
    """An adapter's folder has no config, so its run's changes to the base model are made again."""
    earlier = settings_behind(settings.model)
    if earlier is None or not earlier.lora_r or settings.from_scratch:
        return settings
    taken = replace(settings, model_config=(earlier.model_config or {}) | (settings.model_config or {}) or None)
    if not settings.trains and not settings.quantized:
        taken = replace(taken, **{name: getattr(earlier, name) for name in QUANTIZATION})
    if names := [name for name in ("model_config", *QUANTIZATION) if getattr(taken, name) != getattr(settings, name)]:
        console.notice(f"Taken from the run in {settings.model}: {', '.join(names)}.")
    return taken


def judged_as_trained(setup: "RunSetup", given: Settings) -> "RunSetup":
    """To evaluate on preferences, take what `given` leaves open from the model's run: its loss and its reference."""
    from truetune.runs.inputs import changed_start  # imports transformers

    if not setup.objective.compares:
        return setup
    settings, run, earlier = setup.settings, run_behind(given.model), settings_behind(given.model)
    same_kind = [name for name, other in OBJECTIVES.items() if other.rows == setup.objective.rows]
    if (
        earlier
        and earlier.objective
        and earlier.objective in same_kind
        and given.objective in (None, earlier.objective)
    ):
        kept = {name: getattr(given if given.changed(name) else earlier, name) for name in DECLARED}
        settings = for_objective(setup.config.updated(**kept), earlier.objective).flat()
        setup = replace(setup, config=settings.to_config(), data=replace(setup.data, objective=earlier.objective))
    if setup.data.objective not in DECLARED["ref_model"]:
        return setup
    of_the_run = earlier and settings.ref_model == earlier.ref_model
    role = "ref_model" if settings.ref_model else "model"
    if run and of_the_run and (change := changed_start(run, role, given.trust_remote_code)):
        raise InputError(f"The reference of {given.model} is not as it was: {change}. Name a copy with --ref_model.")
    if settings.ref_model:
        return setup
    started_from = earlier.model if earlier and not earlier.from_scratch else None
    reference = started_from or (setup.spec.base if setup.spec.adapter else None)
    if reference is None:
        console.notice("There is no reference model, so rewards are the model's own log-probs. Set ref_model for one.")
    elif earlier and earlier.model_revision:
        console.notice(
            f"The reference is {reference} as it is now; the run used its revision {earlier.model_revision}."
        )
    return replace(setup, config=setup.config.updated(ref_model=reference))
