"""truetune in Python. Each function takes a YAML file, settings as keywords, or both."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from truetune import console
from truetune.config import DataSettings, Settings, defaults
from truetune.config.dialects.spelling import canonical
from truetune.config.editors import takes_settings
from truetune.config.groups.model import ModelSettings
from truetune.config.groups.objective import DECLARED
from truetune.config.groups.rewards import CODE_SETTINGS
from truetune.config.keywords import SettingKeywords
from truetune.config.paths import refuse_urls
from truetune.config.schema import FIELDS
from truetune.config.values import convert
from truetune.errors import InputError
from truetune.notices import notice, recorded_notices
from truetune.objectives import objective_class
from truetune.objectives.custom import CustomLoss, LossFunction
from truetune.runs.folder import RunFolder, is_checkpoint, run_behind
from truetune.runs.given import read_given
from truetune.runs.train_result import TrainResult
from truetune.training.hooks import Callback, Hooks

if TYPE_CHECKING:
    from truetune.data.inspection import Inspection
    from truetune.data.pretraining.tokenize import TokenizeResult
    from truetune.planning.planner import Plan

Base = str | Path | Settings | None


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

    Example:
        >>> result = truetune.train(model="Qwen/Qwen3-0.6B", data="chats.jsonl", lora_r=16)
        >>> print(result.output_dir, result.loss)
    """
    callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
    if not all(map(callable, callbacks)):
        raise InputError("Each of callbacks must be a function that takes a line of metrics.")
    custom = None if loss is None else CustomLoss(function=loss)
    with recorded_notices() as notices:
        given, loaded = _ready(file, dict(settings), resumes=True)
    if custom and (unused := given.changed(*DECLARED)):
        raise InputError(f"{unused[0]} belongs to a built-in objective, and has no effect beside a loss of your own.")
    if custom and given.has_rewards and (not given.objective or objective_class(given.objective).learns_from_rewards):
        raise InputError("grpo has its own loss. For another one, use Trainer.sample in a loop of your own.")
    identity = custom.identity if custom else ""  # now, before the loss has run
    folder = given.output_dir or defaults.default_output_dir(given, identity)
    if not given.output_dir and (shorter := _same_but_for_length(given, identity, Path(folder))):
        console.notice(f"{shorter} holds this run with another length. To go on from it, add: --output_dir {shorter}")
    given = replace(given, output_dir=str(Path(folder).expanduser()))
    with console.quiet_libraries():
        from truetune.exporting import hub
        from truetune.training.dispatch import run_training

        hub.check_access(given)
        is_main = run_training(given.to_config(), Hooks(custom, callbacks, loaded, notices))
        result = TrainResult.read(RunFolder(str(given.output_dir)))
        if given.push_to_hub and is_main:
            return replace(result, hub_url=hub.push(result.output_dir, str(given.hub_model_id), given.hub_private_repo))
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

    Example:
        >>> truetune.evaluate("runs/support", data="held_out.jsonl")["eval_loss"]
    """
    values: dict[str, Any] = dict(settings)
    if isinstance(file, str | Path):
        refuse_urls(run=file)
        folder = Path(file).expanduser().absolute()
        if folder.is_dir():
            run = RunFolder(folder.parents[1] if is_checkpoint(folder) else folder)
            file = run.path / "run.yaml" if run.exists() else None
            values = {"model": folder} | (values if file is None else _without_its_code(run, values))
    named = {canonical(key) for key in values}
    given = _to_evaluate(read_given(file, values)[0], named)
    given.need("model", "data")
    with console.quiet_libraries(), recorded_notices():
        from truetune.training.dispatch import run_evaluation

        are_training_rows = _scores_training_rows(given, file)
        if are_training_rows:
            notice(
                "scores_training_rows",
                "These are the rows that the run trains on, so the scores say nothing of rows that it has not seen.",
                remedy="Name other rows with `data`.",
            )
        metrics = run_evaluation(given.to_config(), Hooks())
    if are_training_rows and "data" not in named:
        return {re.sub("^eval_", "train_", name): value for name, value in metrics.items()}
    return metrics


@takes_settings
def generate(file: Base = None, /, **settings: Unpack[SettingKeywords]) -> list[dict[str, Any]]:
    """Answer every prompt of `data` with `model`. With `output_file`, the lines are kept, and the same call resumes.

    Args:
        file: A YAML file, truetune's or another trainer's, or a `Settings`.
        **settings: Settings, which override those of `file`.

    Returns:
        A line for each completion, in order, with its prompt, `completion`, `completion_ids` and `finished`.

    Example:
        >>> lines = truetune.generate(model="runs/support", data=[{"prompt": "Where is my order?"}])
        >>> print(lines[0]["completion"])
    """
    named = {canonical(key) for key in settings}
    given = _to_evaluate(read_given(file, _read_only(file, settings, uses_code=False))[0], named)
    given.need("model", "data")
    if given.teacher_model and "temperature" not in named:  # a distillation run's is for its loss
        given = replace(given, temperature=None)
    with console.quiet_libraries():
        from truetune.training.dispatch import run_generation
        from truetune.training.generation import USED

        if unused := sorted(named & FIELDS.keys() - USED):
            console.notice(f"These have no effect on generate: {', '.join(unused)}.")
        return run_generation(given.to_config())


@takes_settings
def inspect(file: Base = None, /, **settings: Unpack[SettingKeywords]) -> "Inspection":
    """Read and tokenize the data as a run would, and load no weights.

    Args:
        file: A YAML file, truetune's or another trainer's, or a `Settings`.
        **settings: Settings, which override those of `file`.

    Returns:
        The examples with their trained tokens, a summary, and all that would be dropped or cut.

    Example:
        >>> found = truetune.inspect(model="Qwen/Qwen3-0.6B", data="chats.jsonl")
        >>> print(found.objective, found.problems())
    """
    given, _ = _ready(file, _read_only(file, settings))
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.runs.data_setup import inspect_run
        from truetune.runs.setup import open_start

        config, spec = open_start(given.to_config())
        return inspect_run(config, spec)


@takes_settings
def plan(file: Base = None, /, **settings: Unpack[SettingKeywords]) -> "Plan":
    """Estimate a run's memory, steps and tokens from the model's config and the data, and load no weights.

    Args:
        file: A YAML file, truetune's or another trainer's, or a `Settings`.
        **settings: Settings, which override those of `file`.

    Returns:
        The memory of each part, whether it fits, and if not, the changes that would make it fit.

    Example:
        >>> plan = truetune.plan(model="Qwen/Qwen3-8B", data="chats.jsonl", gpu="h100")
        >>> print(plan.fits, *plan.advice)
    """
    given, _ = _ready(file, _read_only(file, settings))
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.planning.planner import make_plan

        return make_plan(given.to_config())


@takes_settings
def tokenize(file: Base = None, /, **settings: Unpack[SettingKeywords]) -> "TokenizeResult":
    """Write the text of `data` as a Megatron .bin and .idx pair at `output_prefix`.

    Args:
        file: A YAML file, truetune's or another trainer's, or a `Settings`.
        **settings: Settings, which override those of `file`.

    Returns:
        Where the pair is, with its numbers of documents and tokens.

    Example:
        >>> truetune.tokenize(tokenizer="gpt2", data="corpus/*.jsonl", output_prefix="corpus/tokens")
    """
    given, _ = read_given(file, _read_only(file, settings, uses_code=False))
    given.need("data", "output_prefix")
    if not given.model:
        given.need("tokenizer")
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.data.pretraining.tokenize import tokenize as write_pair
        from truetune.data.row_encoder import RowEncoder
        from truetune.data.tokenizers.loading import load_tokenizer

        return write_pair(RowEncoder.of(given.to_config(), load_tokenizer(given, given.model)))


def _same_but_for_length(given: Settings, loss: str, folder: Path) -> Path | None:
    """The default folder's name follows the run's length too, so more epochs would start again."""
    for other in () if folder.exists() else sorted(folder.parent.glob(f"{folder.name.rpartition('-')[0]}-*")):
        with suppress(InputError):
            earlier = RunFolder(other).settings()
            same = replace(given, max_steps=earlier.max_steps, num_train_epochs=earlier.num_train_epochs)
            if Path(defaults.default_output_dir(same, loss)) == other:
                return other
    return None


def _run_of_file(file: Base) -> RunFolder | None:
    """Return the run that wrote `file`, if it is a run's own run.yaml."""
    if not isinstance(file, str | Path) or Path(file).name != "run.yaml":
        return None
    run = RunFolder(Path(file).parent)
    return run if run.exists() else None


def _read_only(file: Base, given: Mapping[str, Any], uses_code: bool = True) -> dict[str, Any]:
    """Return the overrides for a command that only looks at `file`, and so runs no code that a run's file names."""
    run = _run_of_file(file)
    if run is None:
        return dict(given)
    return _without_its_code(run, given) if uses_code else {"trust_remote_code": False, **given}


def _without_its_code(run: RunFolder, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given` with the overrides that keep a run's files from running code or calling a server unasked."""
    asked = {canonical(key): value for key, value in given.items()}
    earlier = run.config()
    if not convert("trust_remote_code", asked.get("trust_remote_code")):
        for name in CODE_SETTINGS:
            python = [code.name for code in earlier.value(name) if code.is_python]
            if python and name not in asked:
                raise InputError(
                    f"The run's {name} names code, {python[0]}, and a folder's code is not run unasked.",
                    remedy=f"Give `{name}`, or if you trust the run, `trust_remote_code=true`.",
                )
    withheld = ["trust_remote_code"]
    if "vllm_server_base_url" not in asked:
        withheld += ["vllm_server_base_url", "vllm_server_timeout"]
    return {name: None for name in withheld if name not in asked} | dict(given)


def _scores_training_rows(given: Settings, file: Base) -> bool:
    """Tell whether nothing is held out of `data`, and it is what the run behind `model` or `file` trains on."""
    if given.eval_data or given.eval_fraction or any(given.split[1:2]):
        return False
    runs = [run.config() for run in (run_behind(given.model), _run_of_file(file)) if run]
    return any(run.trains and _same_rows(run.data, given) for run in runs)


def _same_rows(first: DataSettings, second: DataSettings) -> bool:
    def places(data: DataSettings) -> list[tuple[str | None, ...]]:
        return [
            (source.path, source.config or data.dataset_config, source.split or data.dataset_split)
            for source in data.sources
        ]

    return set(places(second)) <= set(places(first))


def _to_evaluate(settings: Settings, overridden: set[str]) -> Settings:
    """A training run's file can serve: what it says of the model or the data goes when those are overridden."""
    dropped = {"num_train_epochs", "max_steps"}
    if objective_class(settings.objective).learns_from_rewards:  # they are for its rollouts
        dropped |= {"num_generations", "temperature", "top_p", "top_k"} - overridden
    if "data" in overridden:
        dropped |= {"eval_data", "eval_fraction", "split"} - overridden
    if "model" in overridden and "from_scratch" not in overridden:
        dropped |= {field.name for field in fields(ModelSettings)} - overridden - {"trust_remote_code"}
        dropped |= {name for name in ("load_in_4bit", "load_in_8bit") if not getattr(settings, name)} - overridden
    elif settings.output_dir and RunFolder(settings.output_dir).exists():
        console.notice(
            f"This scores the model that the run started from. For its result: --model {settings.output_dir}"
        )
    reset: dict[str, Any] = {name: FIELDS[name].default for name in dropped} | {"num_train_epochs": 0}
    settings = replace(settings, **reset)
    return settings if settings.data else replace(settings, data=settings.eval_data, eval_data=())


def _ready(file: Base, settings: dict[str, Any], resumes: bool = False) -> tuple[Settings, Any]:
    given, loaded = read_given(file, settings, resumes)
    given.need("model", "data")
    return given, loaded
