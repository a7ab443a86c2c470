"""Whether the settings in hand continue the run that a folder holds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from truetune import console
from truetune.code_digest import Change, change_between
from truetune.config import Settings, to_plain
from truetune.config.groups.layout import CHECKPOINTING
from truetune.config.resolved import resolve
from truetune.config.schema import FIELDS
from truetune.errors import InputError
from truetune.notices import notice
from truetune.optim.schedules import ScheduleConfig, learning_rate_schedule
from truetune.runs import checkpoints, inputs
from truetune.runs.folder import RunFolder, without_reasoning
from truetune.runs.models.saved import as_begun
from truetune.runs.setup import RunSetup

# These name files, which may move. What is in them is covered by the data's fingerprint.
_BY_CONTENT = ("data", "eval_data", "chat_template", "chat_template_kwargs", "tokenizer", "bad_rows")
_OFF_IF_UNSET = ("load_in_4bit", "load_in_8bit", "system_prompt")  # once the model has had its say
_OTHER_TOKENS = "the data's contents, or the tokenizer or template that reads them, have changed"
# The last two may be shares of the length.
_LENGTH = ("num_train_epochs", "max_steps", "early_stopping_patience", "warmup_steps", "eval_steps")
_LAYOUT = ("device", "nproc", "fsdp", "deepspeed", "packing", *(name for name in FIELDS if "_parallel_" in name))


def with_earlier_choices(settings: Settings, earlier: Settings) -> Settings:
    """What was chosen for the machine stays as it was, so that a resumed run ends with the same bits."""
    same_layout = all(getattr(settings, name) == getattr(earlier, name) for name in _LAYOUT)
    names = ("precision", "micro_batch_tokens", *CHECKPOINTING) if same_layout else ("precision",)
    kept: dict[str, Any] = {
        name: getattr(earlier, name) for name in (*names, "quantize_experts") if getattr(settings, name) is None
    }
    if (earlier.columns or {}).get("reasoning") == "" and "reasoning" not in (settings.columns or {}):
        console.notice("This run began without its data's `reasoning` column, and goes on so: --columns reasoning=")
        settings = without_reasoning(settings)
    return as_begun(replace(settings, **kept).to_config(), earlier.to_config()).flat()


def check_same_run(setup: RunSetup, folder: RunFolder, trains: bool = True) -> None:
    now, earlier = to_plain(setup.settings), to_plain(folder.settings())
    changed = [name for name in FIELDS if now[name] != earlier[name] and not FIELDS[name].metadata["free"]]
    changed = [name for name in changed if name not in _OFF_IF_UNSET or now[name] or earlier[name]]
    if trains and is_longer(setup, folder):
        changed = [name for name in changed if name not in _LENGTH]
    same_data = setup.data.fingerprint == folder.state().data_fingerprint
    moved = not set(inputs.MODEL_SETTINGS).isdisjoint(changed)
    uses_models = moved or not trains or folder.state().status != "finished" or is_longer(setup, folder)
    other_models = inputs.changed_inputs(folder, setup.settings, setup.spec) if uses_models else []
    same_models = other_models == [] and (not setup.settings.from_scratch or Path(setup.spec.base).exists())
    by_content = _BY_CONTENT + (() if setup.settings.streaming else ("columns",))  # a stream is not read ahead
    differences = [
        f"{name} was {earlier[name]}, and is now {now[name]}"
        for name in changed
        if not (same_data and name in by_content) and not (same_models and name in inputs.MODEL_SETTINGS)
    ]
    differences += other_models or []
    if trains:
        differences += _changes_of_loss(setup, folder) + _changes_of_rewards(setup, folder)
    if not same_data and not differences and folder.state().format_version == 1:
        _read_otherwise(folder, trains)
    elif not same_data and not differences and not trains:
        console.notice(f"Since the run began, {_OTHER_TOKENS}. The checkpoint is saved all the same.")
    elif not same_data and not differences:
        differences = [_OTHER_TOKENS]
    if trains and not differences and folder.state().columns_fingerprint != setup.columns_fingerprint:
        differences = ["the data's per-token columns, which the loss can read, have changed"]
    if differences:
        listed = "".join(f"\n  {difference}" for difference in differences)
        moving = "\nIf the model that it started with is elsewhere now, add: --model FOLDER" if other_models else ""
        first = "put those back and " if differences == [_OTHER_TOKENS] else ""
        raise InputError(
            f"{folder.path} holds another run, which is left as it is:{listed}\n"
            f"Choose another output_dir, or {first}go on with that run: "
            f"truetune train {folder.path / 'run.yaml'}{moving}"
        )


def _changes_of_loss(setup: RunSetup, folder: RunFolder) -> list[str]:
    """Return the differences in the user's own loss that make this another run, and say the others."""
    before = folder.state().loss
    now = setup.loss.identity if setup.loss else ""
    change = change_between(before, now)
    if change is Change.CODE:
        why = ": its code has changed, or a variable that it reads" if before and now else ""
        return [f"the loss was {before or 'built in'}, and is now {now or 'built in'}{why}"]
    if change is Change.VALUES:
        notice("code_values_changed", "A list, dict or object that the loss reads has changed since the run began.")
    elif change is Change.UNKNOWN:
        _say_not_compared("the loss")
    return []


def _changes_of_rewards(setup: RunSetup, folder: RunFolder) -> list[str]:
    """Return the differences in rewards, tools and environments that make this another run, and say the others."""
    if setup.task is None:
        return []
    state = folder.state()
    differences = []
    for name, now in setup.task.digests.items():
        before = state.code.get(name, now)
        change = change_between(before, now)
        if change is Change.NONE:
            continue
        if name in setup.task.models:
            differences.append(f"the reward model {name} has changed")
        elif change is Change.UNKNOWN:
            _say_not_compared(name)
        elif change is Change.VALUES:
            notice(
                "code_values_changed",
                f"A value that {name} reads from outside its code has changed. The run goes on with it.",
            )
        elif state.status == "failed":  # then it has been mended
            notice(
                "code_changed",
                f"The code of {name} has changed since the run failed. The run goes on with the new code.",
            )
        else:
            differences.append(f"the code of {name} has changed")
    return differences


def _say_not_compared(name: str) -> None:
    notice(
        "code_not_compared",
        f"An earlier release began this run and kept no record of the source text of {name}. It is taken as unchanged.",
    )


def _read_otherwise(folder: RunFolder, trains: bool) -> None:
    """Nothing tells a corrected reading from changed files. The weights are of use either way."""
    cause = (
        f"The data of {folder.path} gives other tokens than it was trained on. Version 0.1.0 began that run, and the "
        "likely cause is that it misread some rows, such as answers marked as context, tool calls in a row or rendered "
        f"chats. Otherwise {_OTHER_TOKENS}."
    )
    if not trains:
        console.notice(f"{cause} The checkpoint is saved with the tokenizer and template as they are now.")
        return
    weights = [folder.path] if folder.state().status == "finished" else folder.checkpoints()[-1:]
    start = "".join(f", and --model {path} to keep what it has learnt" for path in weights)
    raise InputError(
        f"{cause} The run is left as it is.\n"
        "truetune inspect shows how rows are read now. `--columns PART=` hides a column that was not read then.\n"
        f"Or go on with version 0.1.0. Or start a new run with another output_dir{start}."
    )


def is_longer(setup: RunSetup, folder: RunFolder) -> bool:
    return setup.plan.total_steps > folder.state().total_steps > 0


def say_extended(setup: RunSetup, folder: RunFolder) -> None:
    """A run that is asked for more steps goes on from its last checkpoint."""
    state, saved = folder.state(), max(folder.checkpoint_steps(), default=0)
    if state.status == "finished" and saved < (state.result_step or 0):
        raise InputError(
            f"{folder.path} kept no checkpoint of its last step, so its optimizer's state is gone. "
            f"Start a new run from its weights: --model {folder.path}, with another output_dir."
        )
    total, patience = setup.plan.total_steps, setup.settings.early_stopping_patience
    if saved and patience and checkpoints.read_progress(folder, saved)[0].evaluations_since_best >= patience:
        raise InputError(
            f"{folder.path} stopped early, after step {saved:,}, so more steps alone would train nothing. "
            f"Raise early_stopping_patience above {patience} as well."
        )
    rate = learning_rate_schedule(resolve(ScheduleConfig, setup.settings), total)(saved + 1)
    last = [line["learning_rate"] for line in folder.metrics() if line["step"] == saved and "learning_rate" in line]
    console.notice(
        f"The run is extended from {state.total_steps:,} to {total:,} steps, with its optimizer state and data order. "
        f"The schedule is now that of a run of {total:,} steps, so step {saved + 1:,} has the learning rate {rate:.3g}"
        + (f", after {last[-1]:.3g}." if last else ".")
    )


def revisit_finished(setup: RunSetup, folder: RunFolder) -> None:
    """The same command, on a run that has finished. Its models may have moved since."""
    if not any(folder.path.glob("*.safetensors")):
        raise InputError(f"{folder.path} holds this run, finished, but its weights are gone. Use a new output_dir.")
    inputs.relink(folder, setup.settings, setup.spec)
    state = folder.state()
    planned = 0 if setup.settings.early_stopping_patience else state.total_steps  # format 1 has no last_step
    folder.say_missing_metrics(planned if state.last_step is None else state.last_step)
