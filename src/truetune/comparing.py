"""truetune.compare: any two models or endpoints on the same rows. One model is loaded at a time."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from truetune import console, storage, urls
from truetune.config import RunConfig
from truetune.config.build import Base
from truetune.config.dialects.spelling import canonical
from truetune.config.editors import takes_settings
from truetune.config.keywords import SettingKeywords
from truetune.config.paths import DATA_SETTINGS
from truetune.errors import InputError
from truetune.notices import notice, recorded_notices
from truetune.objectives import objective_class
from truetune.runs import reuse
from truetune.runs.folder import RunFolder, whole_run_behind
from truetune.runs.given import read_given
from truetune.runs.opening import open_model
from truetune.runs.verdicts import Verdict, verdict_of

_OF_ITS_PROMPTING = ("system_prompt", "chat_template", "chat_template_kwargs")
_OF_READING_ROWS = (
    "columns",
    "prompt_format",
    "dataset_config",
    "dataset_split",
    "eval_fraction",
    "split",
    "max_samples",
)
_DEFAULT_REWARD = "exact_match"


@dataclass(frozen=True)
class _Side:
    """One of the two: what it is called, and the settings that it is scored with."""

    name: str
    config: RunConfig
    served_name: str | None = None  # which of an endpoint's models

    @property
    def is_endpoint(self) -> bool:
        return _is_endpoint(self.name)


@takes_settings
def compare(
    baseline: str | Path,
    candidate: str | Path | None = None,
    /,
    *,
    baseline_name: str | None = None,
    candidate_name: str | None = None,
    **settings: Unpack[SettingKeywords],
) -> Verdict:
    """Say whether one model is better than another, on the same rows, and what it has forgotten.

    Args:
        baseline: A run, a checkpoint, a model's folder, a Hub id or an OpenAI-compatible endpoint's URL. A run that is
            named alone is the candidate, and the model that it started from is the baseline.
        candidate: Another of those.
        baseline_name: The model to ask for, where the baseline is an endpoint that serves several.
        candidate_name: The same for the candidate.
        **settings: `data` names the rows; by default they are the run's held-out ones. If either model is a run, its
            settings say how both are scored, and these override them.

    Returns:
        What a run keeps as verdict.json: `verdict` is "better", "worse" or "unclear", and `metrics` has each metric's
        two values with the paired 95% interval of their difference.

    Examples:
        >>> truetune.compare("runs/router")["verdict"]
        'better'
        >>> truetune.compare("runs/first", "runs/second", data="tickets.jsonl")["metrics"]["loss"]["interval"]
        [-0.21, -0.08]
    """
    given = {canonical(key): value for key, value in settings.items()}
    if "model" in given:
        raise InputError("compare takes its models as its first arguments, and not as a setting.", settings=["model"])
    with console.quiet_libraries(), recorded_notices():
        if candidate is None:
            verdict = _beside_its_start(_located(baseline), given)
        else:
            verdict = _side_by_side(_located(baseline), _located(candidate), given, (baseline_name, candidate_name))
        if given.keys() & {"data", "eval_data"}:
            stored = None
        else:
            stored = verdict_of(RunFolder(verdict["candidate"]))
    verdict["baseline"] = urls.as_url(verdict["baseline"])
    verdict["candidate"] = urls.as_url(verdict["candidate"])
    if stored and "chosen_step" in stored:
        verdict["chosen_step"] = stored["chosen_step"]
    return verdict


def _beside_its_start(name: str, given: dict[str, Any]) -> Verdict:
    run = _run_of(name)
    if run is None:
        raise InputError(f"{name} is not a run, so it has no starting model. Name a baseline and a candidate.")
    candidate = _Side(name, _candidate_config(name, name, given))
    start = _start_config(name, run, given)
    return _judged(_Side(start.model.name, start), candidate, start.model.name, given)


def _side_by_side(
    baseline: str, candidate: str, given: dict[str, Any], served_names: tuple[str | None, str | None]
) -> Verdict:
    for name, served_name in zip((baseline, candidate), served_names, strict=True):
        if served_name and not _is_endpoint(name):
            raise InputError(f"{served_name} would name one of an endpoint's models, but {name} is no endpoint.")
    lead = next((name for name in (candidate, baseline) if _run_of(name)), None)
    if lead is None and "data" not in given:
        raise InputError("Neither model is a run, so no rows are held out.", remedy="Name the rows with `data`.")
    if _is_endpoint(baseline) or _is_endpoint(candidate):
        if given.get("eval_tasks"):
            raise InputError("eval_tasks needs both models' weights, so it cannot score an endpoint.")
        given = _with_a_reward(lead, given) | {"eval_tasks": None}
    baseline_side = _Side(baseline, _config(baseline, lead, given), served_names[0])
    candidate_side = _Side(candidate, _candidate_config(candidate, lead, given), served_names[1])
    reference = baseline if not baseline_side.is_endpoint else None
    return _judged(baseline_side, candidate_side, reference, given)


def _judged(baseline: _Side, candidate: _Side, reference: str | None, given: Mapping[str, object]) -> Verdict:
    """`reference` is the model that both are held against on preferences, unless the settings name one."""
    from truetune.evaluation.assessment import Assessment
    from truetune.evaluation.comparison import compare_assessments
    from truetune.evaluation.endpoints import assess_endpoint
    from truetune.evaluation.rewards import mirror_win_rates
    from truetune.training.dispatch import run_assessment

    if not candidate.is_endpoint and not Path(candidate.name).exists():  # find a mistyped name before any scoring
        model = candidate.config.model
        open_model(candidate.name, model.trust_remote_code, revision=model.model_revision)
    names_rows = not given.keys().isdisjoint(DATA_SETTINGS)
    on_training_rows = names_rows and any(map(_trained_on_the_rows, (baseline, candidate)))
    if on_training_rows:
        notice("scores_training_rows", "These are the rows that the run trained on, so they flatter it.")
    rows = candidate.config.data
    if objective_class(candidate.config.objective.objective).has_labels:  # both must choose among the same ones
        baseline = replace(baseline, config=baseline.config.updated(data=rows.data, eval_data=rows.eval_data))
    assessments: list[Assessment] = []
    for role, side in (("baseline", baseline), ("candidate", candidate)):
        console.say(f"Scoring the {role}, {side.name}.")
        earlier = assessments[0] if assessments else None
        if side.is_endpoint:
            assessment = assess_endpoint(side.name, role, side.served_name, side.config, earlier)
        else:
            assessment = run_assessment(side.config, reference, earlier)
            assessment.name = side.name
        assessment.definitions = {}  # both were scored by the same settings
        assessments.append(assessment)
    mirror_win_rates(assessments[0].evaluation, assessments[1].evaluation)  # a worker had only a copy of the first
    verdict = compare_assessments(*assessments)
    if verdict is None:
        raise InputError(
            "The two models have no scored row in common. Text is cut into windows by each model's own tokenizer.",
            remedy="Give rows with prompts as `data`.",
        )
    if on_training_rows:
        verdict["on_training_rows"] = True
    return verdict


def _config(model: str, lead: str | None, given: Mapping[str, object]) -> RunConfig:
    """Return the settings that score `model` as the leading run does. Another run is prompted as it was trained."""
    values = dict(given)
    if model != lead and not _is_endpoint(model):
        values["model"] = model
        if _run_of(model):
            values = dict.fromkeys(_OF_ITS_PROMPTING) | _own_prompt_format(model, lead) | values
    base, values = reuse.folder_as_settings(lead, values)
    if lead and model != lead and not _run_of(model) and "system_prompt" not in given:
        values.pop("system_prompt", None)  # it is part of the task, so a model with none of its own gets the run's
    return _for_evaluation(base, values, named=set(values))


def _own_prompt_format(model: str, lead: str | None) -> dict[str, object]:
    """Return a run's `prompt_format` as an override, if it trained on the leading run's data, which has its columns."""
    run = _run_of(model)
    leading = _run_of(lead) if lead else None
    if run is None or leading is None:
        return {}
    own = run.config().data
    if own.prompt_format and reuse.has_same_rows(own, leading.config().data):
        return {"prompt_format": own.prompt_format}
    return {}


def _candidate_config(name: str, lead: str | None, given: Mapping[str, object]) -> RunConfig:
    """Where a run's training rows are at hand, they stay in the settings, so that near copies can be found."""
    run = _run_of(name)
    config = _config(name, lead, given)
    if run is None or "data" not in given or "eval_data" in given or given.keys() & _OF_READING_ROWS:
        return config
    trained = run.config().data
    if trained.split or trained.streaming or not all(Path(source.path).exists() for source in trained.data):
        return config
    return config.updated(data=trained.data, eval_data=config.data.data)


def _start_config(name: str, run: RunFolder, given: Mapping[str, object]) -> RunConfig:
    from truetune.training.judging import starting_model_of

    base, values = reuse.folder_as_settings(name, given)
    values = {key: value for key, value in values.items() if key in given or key != "system_prompt"}
    values |= {"model": starting_model_of(run), "output_dir": None}
    return _for_evaluation(base, values, named=set(values) - {"model"})


def _for_evaluation(base: Base, values: dict[str, Any], named: set[str]) -> RunConfig:
    if "data" in named:
        values = {"max_samples": None} | values  # a run's limit is for its own rows
    config, _ = read_given(base, values)
    config = reuse.without_training(config.updated(output_dir=None), named)
    config.need("data")
    if base is not None and "data" not in named and not config.data.holds_rows_out:
        raise InputError("The run held no rows out.", remedy="Name rows that it has not seen with `data`.")
    return config


def _trained_on_the_rows(side: _Side) -> bool:
    config = side.config
    if config.data.eval_data:
        config = config.updated(data=config.data.eval_data, eval_data=())
    return bool(config.model.model) and reuse.scores_training_rows(config, None)


def _with_a_reward(lead: str | None, given: dict[str, Any]) -> dict[str, Any]:
    run = _run_of(lead) if lead else None
    if "reward_funcs" in given or (run and run.config().rewards.has_rewards):
        return given
    notice(
        "default_reward",
        f"An endpoint gives answers and no loss, so both models' answers are scored by {_DEFAULT_REWARD}.",
        remedy="`reward_funcs` names other ways.",
    )
    return given | {"reward_funcs": [_DEFAULT_REWARD]}


def _located(name: str | Path) -> str:
    """Return a folder by its absolute path, and a Hub id or an endpoint as it is."""
    found = os.path.expanduser(storage.fetch(str(name)))  # noqa: PTH111
    if _is_endpoint(found) or not Path(found).exists():
        return found
    return str(Path(found).absolute())


def _run_of(name: str) -> RunFolder | None:
    folder = Path(name)
    if _is_endpoint(name) or not folder.is_dir():
        return None
    return whole_run_behind(folder)


def _is_endpoint(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))
