"""A training run's settings, as the other commands reuse them."""

from collections.abc import Mapping, Set
from dataclasses import fields
from pathlib import Path
from typing import Any

from truetune import storage
from truetune.config import FIELDS, DataSettings, ModelSettings, RunConfig
from truetune.config.build import Base
from truetune.config.code import Code
from truetune.config.dialects.spelling import canonical
from truetune.config.groups.rewards import CODE_SETTINGS
from truetune.config.paths import is_task_file, refuse_other_urls, settings_file
from truetune.config.values import convert
from truetune.errors import InputError
from truetune.notices import notice
from truetune.objectives import objective_class
from truetune.runs.folder import RunFolder, run_behind, whole_run_behind
from truetune.runs.models.saved import shared_system_prompts

_OF_ROLLOUTS = {"num_generations", "temperature", "top_p", "top_k"}
_OF_THE_DATA = {"eval_data", "eval_fraction", "split"}
_OF_THE_MODEL = {field.name for field in fields(ModelSettings)} - {"trust_remote_code"}


def folder_as_settings(file: Base, given: Mapping[str, object]) -> tuple[Base, dict[str, Any]]:
    """Turn a run, its checkpoint or earlier result, or a model's folder into a file and overrides."""
    if not isinstance(file, str | Path):
        return file, dict(given)
    refuse_other_urls(run=file)
    folder = Path(storage.fetch(file)).expanduser().absolute()
    if not folder.is_dir():
        return file, dict(given)
    run = whole_run_behind(folder)
    if run is None:
        return None, {"model": folder, **given}
    overrides = _without_its_code(run, given)
    named = set(map(canonical, given))
    if "data" in named and "model" not in named and len(shared_system_prompts(run.config().data)) == 1:
        overrides = _with_unset(overrides, "system_prompt")  # the model has it, or the one that its rows had instead
    return run.path / "run.yaml", {"model": folder, **overrides}


def untrusted(file: Base, given: Mapping[str, object], loads_rewards: bool) -> dict[str, Any]:
    """Return the overrides for a command that only looks at `file`, and so runs no code that a run's file names."""
    run = run_of_file(file)
    if run is None:
        return dict(given)
    if loads_rewards:
        return _without_its_code(run, given)
    return _with_unset(given, "trust_remote_code")


def run_of_file(file: Base) -> RunFolder | None:
    """Return the run that wrote `file`, if it is a run's own run.yaml."""
    if not isinstance(file, str | Path):
        return None
    path = Path(settings_file(file))
    if path.name != "run.yaml":
        return None
    run = RunFolder(path.parent)
    return run if run.exists() else None


def _without_its_code(run: RunFolder, given: Mapping[str, object]) -> dict[str, Any]:
    """Return `given` with the overrides that keep a run's files from running code or calling a server unasked."""
    asked = {canonical(key): value for key, value in given.items()}
    if not convert("trust_remote_code", asked.get("trust_remote_code")):
        earlier = run.config()
        unasked = [name for name in CODE_SETTINGS if name not in asked]
        named = {name: [code.name for code in earlier.value(name) if _runs_code(code)] for name in unasked}
        if earlier.rewards.agent_command and "agent_command" not in asked:
            named["agent_command"] = [earlier.rewards.agent_command]
        with_code = [name for name in named if named[name]]
        if with_code:
            first = with_code[0]
            needed = " and ".join(f"`{name}`" for name in with_code)
            raise InputError(
                f"The run's {first} names code, {named[first][0]}, and a folder's code is not run unasked.",
                remedy=f"Give {needed}, or if you trust the run, `trust_remote_code=true`.",
            )
        if any(map(is_task_file, earlier.evaluation.eval_tasks)) and "eval_tasks" not in asked:
            text = "The run's eval_tasks are left out: a task's file can name code, which is not run unasked."
            notice(
                "tasks_left_out", text, remedy="Give `eval_tasks`, or if you trust the run, `trust_remote_code=true`."
            )
            given = _with_unset(given, "eval_tasks")
        if earlier.rewards.judge_base_url and "judge_base_url" not in asked:
            given = _without_its_judge(earlier, given, asked)
        if earlier.objective.teacher_base_url and "teacher_base_url" not in asked:
            given = _without_its_teacher(earlier, given, asked)
    if "vllm_server_base_url" in asked:
        return _with_unset(given, "trust_remote_code")
    return _with_unset(given, "trust_remote_code", "vllm_server_base_url", "vllm_server_timeout")


def _runs_code(code: Code) -> bool:
    if not code.is_grader:
        return code.is_python
    from truetune.rl.rewards.graders.spec import read_grader, runs_python  # slow to import

    return runs_python(read_grader(code.name))


def _without_its_judge(earlier: RunConfig, given: Mapping[str, object], asked: Mapping[str, object]) -> dict[str, Any]:
    """Rows and a key go to no address that only a folder names. Other rewards, or another judge, need none."""
    if asked.keys().isdisjoint({"reward_funcs", "judge_model"}):
        raise InputError(
            f"The run's judge is at {earlier.rewards.judge_base_url}, and a folder's endpoint is not called unasked.",
            remedy="Give `judge_base_url`, or if you trust the run, `trust_remote_code=true`.",
        )
    return _with_unset(given, "judge_base_url", "judge_model")


def _without_its_teacher(
    earlier: RunConfig, given: Mapping[str, object], asked: Mapping[str, object]
) -> dict[str, Any]:
    """As for a judge. Another teacher, or another objective, needs no server."""
    if asked.keys().isdisjoint({"teacher_model", "objective"}):
        raise InputError(
            f"The run's teacher is at {earlier.objective.teacher_base_url}, and a folder's endpoint is not called "
            "unasked.",
            remedy="Give `teacher_base_url`, or if you trust the run, `trust_remote_code=true`.",
        )
    return _with_unset(given, "teacher_base_url", "teacher_top_k")


def _with_unset(given: Mapping[str, object], *names: str) -> dict[str, Any]:
    """Add overrides that put `names` back to their defaults, unless the caller has given them."""
    asked = set(map(canonical, given))
    return {name: None for name in names if name not in asked} | dict(given)


def without_training(config: RunConfig, overridden: Set[str]) -> RunConfig:
    """Make a run's settings serve to evaluate or generate. What they say of an overridden model or data goes."""
    dropped = set()
    if objective_class(config.objective.objective).learns_from_rewards:
        dropped |= _OF_ROLLOUTS
    if "data" in overridden:
        dropped |= _OF_THE_DATA
    dropped |= {"fsdp_shard_size", "launcher"}  # they describe the cluster that it trained on
    if config.layout.launcher == "ray":
        dropped.add("nproc")
    output_dir = config.output.output_dir
    if "model" in overridden and "from_scratch" not in overridden:
        dropped |= _OF_THE_MODEL
        dropped |= {name for name in ("load_in_4bit", "load_in_8bit") if not config.value(name)}
    elif output_dir and RunFolder(output_dir).exists():
        text = "This uses the model that the run started from."
        notice("scores_start", text, remedy=f"For its result: `model={output_dir}`")
    reset = {name: FIELDS[name].default for name in dropped - overridden}
    config = config.updated(**reset, num_train_epochs=0, max_steps=None)
    if config.data.sources:
        return config
    return config.updated(data=config.data.eval_data, eval_data=())


def scores_training_rows(config: RunConfig, file: Base) -> bool:
    """Tell whether nothing is held out of `data`, and it is what the run behind `model` or `file` trains on."""
    data = config.data
    if data.holds_rows_out:
        return False
    earlier = [run.config() for run in (run_behind(config.model.name), run_of_file(file)) if run]
    return any(run.trains and _places(data) <= _places(run.data) for run in earlier)


def has_same_rows(one: DataSettings, other: DataSettings) -> bool:
    """Tell whether two runs take their rows from the same places."""
    return _places(one) == _places(other)


def _places(data: DataSettings) -> set[tuple[str, str | None, str | None]]:
    """Return where the rows come from. Rows that were passed from Python are named by their content, wherever kept."""
    places = set()
    for source in data.sources:
        name = Path(source.path).name
        is_passed = Path(source.path).parent.name in ("rows", "inputs") and name.startswith("rows-")
        path = name if is_passed else source.path
        places.add((path, source.config or data.dataset_config, source.split or data.dataset_split))
    return places
