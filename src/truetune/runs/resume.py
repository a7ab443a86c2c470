"""Whether the settings in hand continue the run that a folder holds."""

from pathlib import Path

from truetune.code_digest import Change, change_between
from truetune.config import FIELDS, RunConfig, defaults
from truetune.config.groups.layout import CHECKPOINTING
from truetune.data.stamps import FileStamps
from truetune.errors import InputError
from truetune.model.vocabulary import ROWS_FROZEN
from truetune.model.weights import checksums
from truetune.notices import Notice, notice
from truetune.optim.schedules import learning_rate_schedule
from truetune.runs import checkpoints, inputs, migrations
from truetune.runs.folder import RunFolder
from truetune.runs.models.saved import as_begun
from truetune.runs.setup import RunSetup

# These name files, which may move. What is in them is covered by the data's fingerprint.
_BY_CONTENT = ("data", "eval_data", "chat_template", "chat_template_kwargs", "tokenizer", "bad_rows")
_OFF_IF_UNSET = ("load_in_4bit", "load_in_8bit", "system_prompt")  # once the model has had its say
_OTHER_TOKENS = "the data's contents, or the tokenizer or template that reads them, have changed"
# The last two may be shares of the length.
_LENGTH = ("num_train_epochs", "max_steps", "early_stopping_patience", "warmup_steps", "eval_steps")
_LAYOUT = (
    *("device", "nproc", "fsdp", "fsdp_shard_size", "deepspeed", "packing"),
    *(name for name in FIELDS if "_parallel_" in name),
)
_FOR_MEMORY = ("micro_batch_tokens", *CHECKPOINTING)


def left_to_the_planner(config: RunConfig, folder: RunFolder) -> list[str]:
    """Return the settings for memory that the user has left open, though they may have come back from run.yaml."""
    stored = {}
    if folder.exists():
        earlier = folder.config()
        stored = {name: earlier.value(name) for name in folder.state().planned}
    return [name for name in _FOR_MEMORY if config.value(name) in (None, stored.get(name))]


def with_earlier_choices(config: RunConfig, folder: RunFolder, ranks: int) -> RunConfig:
    """Keep what was chosen as the run began, for its machine too, so that a resumed run ends with the same bits."""
    earlier = folder.config()
    kept = ["precision", "quantize_experts"]
    has_as_many_ranks = folder.state().ranks in (0, ranks)  # with fewer, a sharded run has less memory to spare
    if has_as_many_ranks and all(config.value(name) == earlier.value(name) for name in _LAYOUT):
        kept += _FOR_MEMORY
    else:
        config = config.updated(**dict.fromkeys(left_to_the_planner(config, folder)))
    config = config.with_defaults(**{name: earlier.value(name) for name in kept})
    config = migrations.keep_reasoning_unread(config, earlier)
    config = migrations.keep_labels_unread(config, earlier, dict(folder.state().summary))
    return as_begun(inputs.as_started(config, folder), earlier)


def with_first_step_size(config: RunConfig, folder: RunFolder, data_ranks: int) -> RunConfig:
    """Keep a step as large as it was, where its size is given for each device and the number of devices has changed."""
    per_device = defaults.step_size_per_device(config)
    earlier = folder.config().training
    total = earlier.batch_tokens or earlier.batch_size
    is_same = per_device == folder.state().step_size_per_device
    if not per_device or not is_same or not total or total == per_device * data_ranks:
        return config
    name = "batch_tokens" if earlier.batch_tokens else "batch_size"
    text = f"The number of devices has changed. {name} stays {total:,} over all of them, so the steps stay the same."
    notice("step_size_kept", text, settings=[name])
    return defaults.with_step_size(config, total)


def check_same_run(setup: RunSetup, folder: RunFolder, trains: bool = True) -> None:
    """Refuse to go on with another run's folder. Without `trains`, its checkpoint is only to be written as a model."""
    state = folder.state()
    same_data = setup.data.fingerprint == state.data_fingerprint
    extends = trains and is_longer(setup, folder)
    changes = _changed_settings(setup.config, folder.config(), ignored=_LENGTH if extends else ())

    models_moved = not changes.keys().isdisjoint(inputs.MODEL_SETTINGS)
    uses_models = models_moved or extends or not trains or state.status != "finished"
    other_models = inputs.changed_inputs(folder, setup.config, setup.spec) if uses_models else []
    harmless: list[str] = []
    if other_models == [] and (not setup.spec.from_scratch or Path(setup.spec.base).exists()):
        harmless += inputs.MODEL_SETTINGS
    if same_data:
        harmless += _BY_CONTENT
    if same_data and not setup.config.data.streaming:  # a stream is not read ahead
        harmless.append("columns")

    differences = [change for name, change in changes.items() if name not in harmless]
    differences += other_models or []
    if trains:
        differences += _changes_of_loss(setup, folder) + _changes_of_rewards(setup, folder)
    if differences:
        remedy = "If the model that it started with is elsewhere now, name it in `model`." if other_models else ""
        raise _another_run(folder, differences, remedy=remedy)
    if not same_data:
        _judge_other_tokens(folder, trains)
    elif trains and state.columns_fingerprint != setup.columns_fingerprint:
        raise _another_run(folder, ["the data's per-token columns, which the loss can read, have changed"])
    if trains and state.status == "finished":  # any other run compares with its checkpoint's
        for stamps, earlier in zip(stamps_of(setup), state.data_stamps, strict=False):
            stamps.check(earlier)


def check_same_token_rows(config: RunConfig, folder: RunFolder, notices: list[Notice]) -> None:
    """Refuse to turn vLLM on or off where that changes which weights train. `notices` are this start's."""
    had_server = bool(folder.config().rewards.vllm_server_base_url)
    if had_server == bool(config.rewards.vllm_server_base_url) or not folder.checkpoint_steps():
        return
    with_server = folder.state().notices if had_server else notices
    if any(each.code == ROWS_FROZEN for each in with_server):
        difference = (
            f"it began {'with' if had_server else 'without'} vllm_server_base_url, "
            "and the rows of this model's chat markers train only without it"
        )
        raise _another_run(folder, [difference])


def stamps_of(setup: RunSetup) -> list[FileStamps]:
    """Return those of the token files, and then of each source of the stream."""
    stream = setup.data.stream
    return [setup.data.stamps, *(stream.stamps if stream else [])]


def is_longer(setup: RunSetup, folder: RunFolder) -> bool:
    """Return whether the settings ask for more steps than the folder's run was to have."""
    return setup.plan.total_steps > folder.state().total_steps > 0


def say_extended(setup: RunSetup, folder: RunFolder) -> None:
    """Say that a run which is asked for more steps goes on from its last checkpoint, or refuse if it cannot."""
    state = folder.state()
    saved = max(folder.checkpoint_steps(), default=0)
    if state.status == "finished" and saved < (state.last_step or 0):
        raise InputError(
            f"{folder.path} kept no checkpoint of its last step, so its optimizer's state is gone.",
            remedy=f"Start a new run from its weights: `model={folder.path}`, with another `output_dir`.",
        )
    patience = setup.config.evaluation.early_stopping_patience
    if saved and patience and checkpoints.read_progress(folder, saved)[0].evaluations_since_best >= patience:
        raise InputError(
            f"{folder.path} stopped early, after step {saved:,}, so more steps alone would train nothing.",
            remedy=f"Raise `early_stopping_patience` above {patience} as well.",
        )
    total = setup.plan.total_steps
    rate = learning_rate_schedule(setup.config.training, total)(saved + 1)
    last = [line["learning_rate"] for line in folder.metrics() if line["step"] == saved and "learning_rate" in line]
    after = f", after {last[-1]:.3g}" if last else ""
    notice(
        "run_extended",
        f"The run is extended from {state.total_steps:,} to {total:,} steps, with its optimizer state and data order. "
        f"The schedule is now that of a run of {total:,} steps, so step {saved + 1:,} has the learning rate "
        f"{rate:.3g}{after}.",
    )


def revisit_finished(setup: RunSetup, folder: RunFolder) -> None:
    """Answer the same command on a run that has finished: check its result, and follow its models if they moved."""
    if not any(folder.path.glob("*.safetensors")):
        raise InputError(
            f"{folder.path} holds this run, finished, but its weights are gone.", remedy="Use a new `output_dir`."
        )
    checksums.verify(folder.path)
    inputs.relink(folder, setup.config, setup.spec)
    state = folder.state()
    if migrations.knows_its_last_step(state.trained_in_format, setup.config):
        folder.say_missing_metrics(state.last_step or 0)


def _changed_settings(now: RunConfig, earlier: RunConfig, ignored: tuple[str, ...]) -> dict[str, str]:
    """Describe, by name, each setting that differs and that decides what the run learns."""
    new = now.to_plain()
    old = earlier.to_plain()
    changes = {}
    for name, field in FIELDS.items():
        both_off = name in _OFF_IF_UNSET and not new[name] and not old[name]
        if new[name] != old[name] and not (field.metadata["free"] or both_off or name in ignored):
            changes[name] = f"{name} was {old[name]}, and is now {new[name]}"
    return changes


def _another_run(folder: RunFolder, differences: list[str], first: str = "", remedy: str = "") -> InputError:
    listed = "".join(f"\n  {difference}" for difference in differences)
    return InputError(
        f"{folder.path} holds another run, which is left as it is:{listed}\n"
        f"Choose another output_dir, or {first}go on with that run: truetune train {folder.path / 'run.yaml'}"
        + ("\n" if remedy else ""),
        settings=["output_dir"],
        remedy=remedy,
        code="another_run",
    )


def _judge_other_tokens(folder: RunFolder, trains: bool) -> None:
    """Refuse to train on where the same settings give other tokens. A checkpoint's weights are still of use."""
    state = folder.state()
    misread = migrations.why_read_otherwise(state.trained_in_format)
    if misread is None and trains:
        raise _another_run(folder, [_OTHER_TOKENS], first="put those back and ")
    if misread is None:
        notice("data_changed", f"Since the run began, {_OTHER_TOKENS}. The checkpoint is saved all the same.")
        return
    cause = f"The data of {folder.path} gives other tokens than it was trained on. {misread} Otherwise {_OTHER_TOKENS}."
    if not trains:
        notice("data_changed", f"{cause} The checkpoint is saved with the tokenizer and template as they are now.")
        return
    if state.status == "finished":
        weights = [folder.path]
    else:
        weights = folder.checkpoints()[-1:]
    start = "".join(f", and `model={path}` to keep what it has learnt" for path in weights)
    raise InputError(
        f"{cause} The run is left as it is.",
        remedy="truetune inspect shows how rows are read now. `columns=PART=` hides a column that was not read then.\n"
        f"Or go on with the release that began it. Or start a new run with another `output_dir`{start}.",
    )


def _changes_of_loss(setup: RunSetup, folder: RunFolder) -> list[str]:
    """Return the differences in the user's own loss that make this another run, and say the others."""
    before = folder.state().loss
    now = setup.loss.identity if setup.loss else ""
    change = change_between(before, now)
    if change is Change.CODE:
        why = ""
        if before and now:
            why = ": its code has changed, or a variable that it reads"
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
        elif name == "judge_model":
            differences.append("the weights of judge_model have changed")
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
