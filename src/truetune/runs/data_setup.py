"""Read a run's rows as what they are for: examples with answers, prompts to sample from, or both."""

from dataclasses import fields, replace
from functools import partial

from truetune.config import RunConfig, combinations
from truetune.config.build import objectives_taking
from truetune.config.groups.objective import DECLARED
from truetune.data.inspection import Inspection, inspect_data, inspect_prompts
from truetune.data.preparation import prepare
from truetune.data.pretraining.token_files import is_token_file
from truetune.data.prompt_sets import PromptSets, PromptTree, prompts_of
from truetune.data.row_encoder import RowEncoder
from truetune.data.run_data import RunData
from truetune.data.sources.opening import has_answers, why_no_loss
from truetune.errors import InputError
from truetune.inference.sampling import sampling_of
from truetune.model.spec import ModelSpec
from truetune.notices import Notice, notice, send
from truetune.objectives import objective_class
from truetune.objectives.distill import Distill
from truetune.objectives.grpo import GRPO
from truetune.rl.rewards.task import Task, TaskCode
from truetune.runs.models.judge_model import LocalJudge
from truetune.runs.models.reward_model import RewardModel

_SAMPLING = ("num_generations", "max_completion_length", "temperature", "top_p", "top_k")


def open_data(config: RunConfig, spec: ModelSpec, loads_code: bool = True) -> tuple[RunData, Task | None]:
    """Return a run's data, and its task if it has rewards. Without `loads_code` there is no task."""
    encoder = RowEncoder.of(config, spec.prompting, spec.vocabulary)
    if not config.rewards.has_rewards and not _names_rl(config):
        if _student_answers_all(config, encoder):
            data = _student_prompts(config, PromptSets(encoder))
        else:
            data = _with_answers(config, encoder)
        _say_unused(config, data.objective)
        return data, None
    code = None
    if loads_code:
        code = TaskCode.load(config, partial(RewardModel, config=config), partial(LocalJudge, config=config))
    sets = PromptSets(encoder, code.toolbox.schemas_for if code and code.toolbox else None)
    data, held_out = _with_rewards(config, sets)
    if code is None:
        return data, None
    return data, Task.of(config, code, sets, held_out, spec.position_limit)


def inspect_run(config: RunConfig, spec: ModelSpec) -> Inspection:
    """Return what a run would train on, with what its built-in rewards would misjudge."""
    encoder = RowEncoder.of(config, spec.prompting, spec.vocabulary)
    if _is_rl(config, encoder):
        combinations.check(config.updated(objective=GRPO.name))
        data, task = open_data(config, spec)
        assert task is not None
        inspection = inspect_prompts(data, task.sets)
    else:
        inspection = inspect_data(encoder)
        if config.changed("train_on"):  # the rows may have chosen an objective that it does not go with
            combinations.check(config.updated(objective=inspection.objective))
        is_checked = any(code.is_built_in or code.is_grader or code.rubric for code in config.rewards.reward_funcs)
        task = open_data(config, spec)[1] if is_checked else None
    if task:
        inspection.notices.extend(task.findings)
    if task and task.agent:
        text = "The agent gets each whole row and makes its own prompts. Those shown here are not what is trained on."
        inspection.notices.append(Notice("prompts_by_agent", text))
    return inspection


def _with_rewards(config: RunConfig, sets: PromptSets) -> tuple[RunData, list[PromptTree]]:
    """Return the data, and the prompts that an evaluation answers."""
    if _student_answers_all(config, sets.encoder):
        data = _student_prompts(config, sets)
        return data, _evaluated(config, data)
    if _is_rl(config, sets.encoder) or not _gives_a_loss(config, sets.encoder):
        data = _rl_prompts(config, sets)
        return data, _evaluated(config, data)
    answered = _with_answers(config, sets.encoder)
    if answered.labels:  # a row's text is then asked as a user's message
        sets.encoder = sets.encoder.with_config(objective=answered.objective)
    held_out = _held_out_prompts(config, answered, sets)
    return replace(answered, fingerprint=f"{answered.fingerprint} {sets.fingerprint}"), held_out


def _names_rl(config: RunConfig) -> bool:
    return objective_class(config.objective.objective).learns_from_rewards


def _is_rl(config: RunConfig, encoder: RowEncoder) -> bool:
    """An evaluation keeps the objective of rows that have answers, so as to give their loss too."""
    if config.objective.objective or not config.rewards.has_rewards:
        return _names_rl(config)
    fitting = [objective_class(name) for name in objectives_taking(config.objective)]
    if config.trains or (fitting and all(objective.learns_from_rewards for objective in fitting)):
        return True
    return not _has_answers(encoder, evaluation=bool(config.data.eval_data))


def _student_answers_all(config: RunConfig, encoder: RowEncoder) -> bool:
    return config.value("lmbda") == 1 and not _has_answers(encoder, evaluation=False)


def _has_answers(encoder: RowEncoder, evaluation: bool) -> bool:
    if evaluation:
        source = encoder.config.eval_data[0]
    else:
        source = encoder.config.data[0]
    return is_token_file(source) or has_answers(source, encoder.config, evaluation=evaluation)


def _student_prompts(config: RunConfig, sets: PromptSets) -> RunData:
    return sets.as_run_data(Distill.name, 1, sampling_of(config.sampling).max_completion_length)


def _rl_prompts(config: RunConfig, sets: PromptSets) -> RunData:
    count = config.sampling.num_generations or (GRPO.num_generations if config.trains else 1)
    batch_settings = config.changed("per_device_train_batch_size", "gradient_accumulation_steps")
    if config.trains and batch_settings:
        text = f"A batch counts prompts, each with {count} completions, unlike TRL's."
        notice("batch_counts_prompts", text, settings=batch_settings)
    return sets.as_run_data(GRPO.name, count, sampling_of(config.sampling).max_completion_length)


def _with_answers(config: RunConfig, encoder: RowEncoder) -> RunData:
    has_teacher = config.objective.teacher_model or config.objective.teacher_base_url
    if has_teacher and not config.data.streaming and _lacks_answers(encoder):
        cause = why_no_loss(encoder.config.data[0], replace(encoder.config, bad_rows="error"), evaluation=False)
        raise InputError(
            f"The teacher has no answers to score: {cause}.",
            remedy="Name their column, as in `columns=completion=NAME`. Or set `lmbda=1`, and the student writes them.",
        )
    return prepare(encoder)


def _lacks_answers(encoder: RowEncoder) -> bool:
    source = encoder.config.data[0]
    if _has_answers(encoder, evaluation=False):
        return False
    return why_no_loss(source, replace(encoder.config, bad_rows="skip"), evaluation=False) is not None


def _gives_a_loss(config: RunConfig, encoder: RowEncoder) -> bool:
    """An evaluation that was asked for rewards alone does without a loss, where an answer cannot give one."""
    if config.objective.objective or config.changed(*DECLARED):
        return True
    for evaluation, sources in [(False, encoder.config.data), (True, encoder.config.eval_data)]:
        for source in sources:
            if is_token_file(source):
                continue
            cause = why_no_loss(source, encoder.config, evaluation)
            if cause:
                notice("no_loss", f"The rows are read as prompts, so there is no loss. As rows with answers: {cause}.")
                return False
    return True


def _evaluated(config: RunConfig, data: RunData) -> list[PromptTree]:
    """Return the prompts to evaluate on, of data that is prompts alone."""
    if data.eval:
        return list(prompts_of(data.eval, range(len(data.eval))))
    if config.trains:
        return []
    return list(prompts_of(data.train, range(len(data.train))))


def _held_out_prompts(config: RunConfig, data: RunData, sets: PromptSets) -> list[PromptTree]:
    """Return the prompts of the rows that the loss is evaluated on."""
    settings = config.data
    parts = sets.read(settings.eval_data or settings.data, evaluation=bool(settings.eval_data))
    prompts = [tree for part in parts for tree in part]
    if settings.eval_fraction and data.eval is not None:
        origins = set(map(data.eval.origin, range(len(data.eval))))
        prompts = [tree for tree in prompts if tree.row.origin in origins]
        if not prompts:
            text = "eval_fraction holds out windows of text, which are no prompts."
            raise InputError(text, remedy="Give `eval_data` instead.")
    for finding in sets.losses():
        send(finding)
    return prompts


def _say_unused(config: RunConfig, objective: str) -> None:
    if config.value("lmbda"):
        if config.sampling.num_generations:
            text = "num_generations has no effect: the student writes one answer to a prompt."
            notice("settings_unused", text, settings=["num_generations"])
        return
    read = {field.name for field in fields(objective_class(objective))}
    unused = [name for name in config.changed(*_SAMPLING) if name not in read]
    if unused:
        text = f"This run samples no answers, so these have no effect: {', '.join(unused)}."
        notice("settings_unused", text, settings=unused)
