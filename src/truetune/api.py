"""truetune in Python. Each function takes a YAML file, settings as keywords, or both."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from truetune import console, storage
from truetune.config import FIELDS, RunConfig
from truetune.config.build import Base
from truetune.config.dialects.spelling import canonical
from truetune.config.editors import takes_settings
from truetune.config.groups.objective import DECLARED
from truetune.config.keywords import SettingKeywords
from truetune.errors import InputError
from truetune.notices import notice, recorded_notices
from truetune.objectives import objective_class
from truetune.objectives.custom import CustomLoss, LossFunction
from truetune.results import TrainResult
from truetune.runs import reuse
from truetune.runs.folder import RunFolder
from truetune.runs.given import choose_output_dir, read_given
from truetune.training.hooks import Callback, Hooks

if TYPE_CHECKING:
    from truetune.data.inspection import Inspection
    from truetune.data.pretraining.tokenize import TokenizeResult
    from truetune.planning.planner import Plan


@takes_settings
def train(
    file: Base = None,
    /,
    *,
    loss: LossFunction | None = None,
    callbacks: Iterable[Callback] = (),
    **settings: Unpack[SettingKeywords],
) -> TrainResult:
    """Train a model, or resume the same run.

    Args:
        file: A YAML file, truetune's or another trainer's, or a `Settings`.
        loss: A function of `(log_probs, inputs)` that takes the objective's place, and returns a sum over tokens.
        callbacks: Each gets every line of metrics, and ends the run by returning True.
        **settings: Settings, which override those of `file`. `data` may be rows, and `model` a loaded model.

    Returns:
        Where the result is, with its metrics.

    Raises:
        InputError: A setting, a file or a row is wrong.
        Interrupted: A signal stopped the run. The same call resumes it.
        RunError: The run started, and could not go on.

    Examples:
        >>> result = truetune.train(model="Qwen/Qwen3-0.6B", data="chats.jsonl", lora_r=16)
        >>> print(result.output_dir, result.loss)
    """
    callbacks = _checked_callbacks(callbacks)
    own_loss = None if loss is None else CustomLoss(function=loss)
    with recorded_notices() as notices:
        config, loaded = read_given(file, settings, resumes=True)
    config.need("model", "data")
    identity = ""
    if own_loss:
        _check_takes_own_loss(config)
        identity = own_loss.identity  # now, before the loss has run
    folder = choose_output_dir(config, identity)
    config = config.updated(output_dir=str(folder))
    output = config.output
    with console.quiet_libraries():
        from truetune.exporting import hub
        from truetune.training.dispatch import run_training

        hub.check_access(output)
        is_main = run_training(config, Hooks(own_loss, callbacks, loaded, notices))
        storage.fetch(folder, weights=is_main)  # the main worker may have been on another machine
        result = TrainResult.read(RunFolder(folder))
        if output.push_to_hub and is_main:
            return replace(result, hub_url=hub.push(folder, str(output.hub_model_id), output.hub_private_repo))
        return result


@takes_settings
def evaluate(file: Base = None, /, **settings: Unpack[SettingKeywords]) -> dict[str, Any]:
    """Measure the loss of `model` on `data`, or on its held-out part, with perplexity, accuracy or rewards.

    Args:
        file: A run's folder or a checkpoint, which is scored with that run's settings; or a YAML file, or a `Settings`.
        **settings: Settings, which override those of `file`.

    Returns:
        The metrics, such as `eval_loss`. Where a run held no rows out, its training rows are scored, and the names
        begin with `train_`.

    Examples:
        >>> truetune.evaluate("runs/support", data="held_out.jsonl")["eval_loss"]
    """
    base, values = reuse.folder_as_settings(file, settings)
    named = set(map(canonical, values))
    config, _ = read_given(base, values)
    config = reuse.without_training(config, named)
    config.need("model")
    if not config.evaluation.eval_tasks:
        config.need("data")
    are_training_rows = config.data.sources and reuse.scores_training_rows(config, base)
    if are_training_rows:
        notice(
            "scores_training_rows",
            "These are the rows that the run trains on, so the scores say nothing of rows that it has not seen.",
            remedy="Name other rows with `data`.",
        )
    with console.quiet_libraries(), recorded_notices():
        from truetune.training.dispatch import run_evaluation

        metrics = run_evaluation(config, Hooks())
    if are_training_rows and "data" not in named:
        return {re.sub("^eval_(?!tasks/)", "train_", name): value for name, value in metrics.items()}
    return metrics


@takes_settings
def generate(file: Base = None, /, **settings: Unpack[SettingKeywords]) -> list[dict[str, Any]]:
    """Answer every prompt of `data` with `model`. With `output_file`, the lines are kept, and the same call resumes.

    Args:
        file: A YAML file, truetune's or another trainer's, or a `Settings`.
        **settings: Settings, which override those of `file`.

    Returns:
        A line for each completion, in order, with its prompt, `completion`, `completion_ids` and `finished`.

    Examples:
        >>> lines = truetune.generate(model="runs/support", data=[{"prompt": "Where is my order?"}])
        >>> print(lines[0]["completion"])
    """
    named = set(map(canonical, settings))
    config, _ = read_given(file, reuse.untrusted(file, settings, loads_rewards=False))
    config = reuse.without_training(config, named)
    config.need("model", "data")
    if config.objective.teacher_model and "temperature" not in named:  # a distillation run's is for its loss
        config = config.updated(temperature=None)
    with console.quiet_libraries():
        from truetune.training.dispatch import run_generation
        from truetune.training.generation import USED

        unused = sorted(named & FIELDS.keys() - USED)
        if unused:
            notice("settings_unused", f"These have no effect on generate: {', '.join(unused)}.", settings=unused)
        return run_generation(config)


@takes_settings
def inspect(file: Base = None, /, **settings: Unpack[SettingKeywords]) -> "Inspection":
    """Read and tokenize the data as a run would, and load no weights.

    Args:
        file: A YAML file, truetune's or another trainer's, or a `Settings`.
        **settings: Settings, which override those of `file`.

    Returns:
        The examples with their trained tokens, a summary, and all that would be dropped or cut.

    Examples:
        >>> found = truetune.inspect(model="Qwen/Qwen3-0.6B", data="chats.jsonl")
        >>> print(found.objective, found.problems())
    """
    config, _ = read_given(file, reuse.untrusted(file, settings, loads_rewards=True), weights=False)
    config.need("model", "data")
    with console.quiet_libraries(), recorded_notices():
        from truetune.runs.data_setup import inspect_run
        from truetune.runs.setup import open_start

        return inspect_run(*open_start(config))


@takes_settings
def plan(file: Base = None, /, **settings: Unpack[SettingKeywords]) -> "Plan":
    """Estimate a run's memory, steps and tokens from the model's config and the data, and load no weights.

    Args:
        file: A YAML file, truetune's or another trainer's, or a `Settings`.
        **settings: Settings, which override those of `file`.

    Returns:
        The memory of each part, whether it fits, and if not, the changes that would make it fit.

    Examples:
        >>> plan = truetune.plan(model="Qwen/Qwen3-8B", data="chats.jsonl", gpu="h100")
        >>> print(plan.fits, *plan.advice)
    """
    config, _ = read_given(file, reuse.untrusted(file, settings, loads_rewards=True), weights=False)
    config.need("model", "data")
    with console.quiet_libraries(), recorded_notices():
        from truetune.planning.planner import make_plan

        planned = make_plan(config)
        if config.evaluation.eval_tasks:
            from truetune.evaluation.benchmarks.tasks import Benchmarks

            Benchmarks(config)  # refuses what a run would
    return planned


@takes_settings
def tokenize(file: Base = None, /, **settings: Unpack[SettingKeywords]) -> "TokenizeResult":
    """Write the text of `data` as a Megatron .bin and .idx pair at `output_prefix`.

    Args:
        file: A YAML file, truetune's or another trainer's, or a `Settings`.
        **settings: Settings, which override those of `file`.

    Returns:
        Where the pair is, with its numbers of documents and tokens.

    Examples:
        >>> truetune.tokenize(tokenizer="gpt2", data="corpus/*.jsonl", output_prefix="corpus/tokens")
    """
    config, _ = read_given(file, reuse.untrusted(file, settings, loads_rewards=False), weights=False)
    config.need("data", "output_prefix")
    if not config.model.model:
        config.need("tokenizer")
    with console.quiet_libraries(), recorded_notices():
        from truetune.core.prompting import Prompting
        from truetune.data.pretraining.tokenize import tokenize as write_pair
        from truetune.data.row_encoder import RowEncoder
        from truetune.data.tokenizers.loading import load_tokenizer

        tokenizer = load_tokenizer(config.model, config.model.model)
        return write_pair(RowEncoder.of(config, Prompting(tokenizer, is_chat=False)))


def _checked_callbacks(callbacks: Callback | Iterable[Callback] | None) -> list[Callback]:
    listed = [callbacks] if callable(callbacks) else list(callbacks or ())
    if not all(map(callable, listed)):
        raise InputError("Each of callbacks must be a function that takes a line of metrics.")
    return listed


def _check_takes_own_loss(config: RunConfig) -> None:
    unused = config.changed(*DECLARED)
    if unused:
        text = f"{unused[0]} belongs to a built-in objective, and has no effect beside a loss of your own."
        raise InputError(text, settings=unused)
    objective = config.objective.objective
    if config.rewards.has_rewards and (not objective or objective_class(objective).learns_from_rewards):
        raise InputError("grpo has its own loss. For another one, use Trainer.sample in a loop of your own.")
