"""A run's rewards and tools, with the prompts that they serve. All of it is checked before any weights load."""

from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from truetune import console
from truetune.config import Settings
from truetune.config.build import objectives_taking
from truetune.config.groups.objective import DECLARED
from truetune.config.resolved import resolve
from truetune.data.config import DataConfig
from truetune.data.preparation import prepare
from truetune.data.pretraining.token_files import is_token_file
from truetune.data.prompt_sets import PromptSets, PromptTree, prompts_of
from truetune.data.row_encoder import RowEncoder
from truetune.data.run_data import RunData
from truetune.data.sources.opening import has_answers
from truetune.errors import InputError
from truetune.notices import send
from truetune.objectives import OBJECTIVES
from truetune.objectives.grpo import GRPO
from truetune.rl.rewards.functions import ModelReward, OpenModel, load_reward_functions
from truetune.rl.rewards.reference_check import check_built_in_rewards
from truetune.rl.rewards.scoring import Rewards
from truetune.rl.rewards.tool_turns import ToolTurns
from truetune.rl.rewards.tools import Toolbox

_SAMPLING = ("num_generations", "max_completion_length", "temperature", "top_p", "top_k")
_USUAL_COMPLETION = 512
_CANNOT_SAMPLE = (*(f"{axis}_parallel_size" for axis in ("tensor", "pipeline", "context", "expert")), "deepspeed")


@dataclass(frozen=True)
class Task:
    rewards: Rewards
    toolbox: Toolbox | None
    turns: ToolTurns | None  # with a toolbox
    sets: PromptSets
    held_out: list[PromptTree]  # what an evaluation answers

    @property
    def digests(self) -> dict[str, str]:
        """Of the user's code and of reward models' weights, by name."""
        rewards = {each.name: each.digest for each in self.rewards.functions if each.digest}
        rewards |= {name: model.digest for name, model in self.models.items()}
        return rewards | (self.toolbox.digests if self.toolbox else {})

    @property
    def models(self) -> dict[str, ModelReward]:
        return {each.name: each.function for each in self.rewards.functions if isinstance(each.function, ModelReward)}

    def most_prompts(self, settings: Settings) -> tuple[int, int]:
        """How many are sampled at once, at most, and the longest's tokens."""
        step = int(settings.batch_size or 0) if settings.objective == "grpo" and settings.trains else 0
        return step or len(self.held_out), max(tree.size for _, tree in self.sets.rows if tree)

    def lines(self) -> list[tuple[str, str]]:
        rewards = (each.name + f" x {each.weight:g}" * (each.weight != 1) for each in self.rewards.functions)
        tools = [schema["function"]["name"] for schema in self.toolbox.schemas] if self.toolbox else []
        return [("rewards", ", ".join(rewards)), *[("tools", ", ".join(tools))] * bool(tools)]


def open_task(
    settings: Settings,
    tokenizer: Any,
    vocabulary: int,
    context: int | None,
    open_model: OpenModel,
    loads_code: bool = True,
) -> tuple[RunData, Task | None]:
    """The run's data, and its task if it has rewards. Without `loads_code` there is no task, to open a checkpoint."""
    if settings.lmbda and settings.trains and (divided := settings.changed(*_CANNOT_SAMPLE)):
        raise InputError(f"With {divided[0]}, the student cannot sample the answers that lmbda asks for. Use fsdp.")
    encoder = RowEncoder.of(settings.to_config(), tokenizer, vocabulary)
    length = settings.max_completion_length or _USUAL_COMPLETION
    student_answers_all = settings.lmbda == 1 and _has_no_answers(replace(settings, eval_data=()))
    if not settings.has_rewards and settings.objective != "grpo":
        if student_answers_all:
            data = PromptSets(encoder).as_run_data("distill", 1, length)
        else:
            data = _with_answers(settings, encoder)
        _say_unused(settings, data.objective)
        return data, None
    toolbox = Toolbox(settings) if loads_code and (settings.tools or settings.environment_factory) else None
    tools = toolbox.schemas_for if toolbox else None
    own_rewards = toolbox.reward_functions() if toolbox else []
    functions = load_reward_functions(settings, open_model, own_rewards) if loads_code else []
    if loads_code and not functions:
        also = ", or an environment with a get_reward method" * bool(settings.environment_factory)
        raise InputError(f"objective {settings.objective or 'grpo'} needs reward_funcs{also}: what scores an answer.")
    _check_layout(settings)
    if student_answers_all:
        sets = PromptSets(encoder, tools)
        data = sets.as_run_data("distill", 1, length)
        _check_evaluates(settings, data)
        held_out = _evaluated(settings, data)
    elif not is_grpo(settings) and (answered := _for_a_loss(settings, encoder)):
        sets = PromptSets(encoder, tools)
        held_out = _held_out_prompts(settings, answered, sets)
        data = replace(answered, fingerprint=f"{answered.fingerprint} {sets.fingerprint}")
    else:
        grpo = _checked_grpo(settings)
        sets = PromptSets(encoder, tools)
        data = sets.as_run_data("grpo", grpo.num_generations, grpo.max_completion_length)
        held_out = _evaluated(settings, data)
    if not loads_code:
        return data, None
    rows = [row for row, _ in sets.rows]
    rewards = Rewards(functions, rows, settings.reward_timeout)
    rewards.check_arguments(environments=bool(settings.environment_factory))
    for finding in check_built_in_rewards(functions, rows):
        send(finding)
        sets.findings.append(finding)
    turns = ToolTurns(encoder, toolbox.schemas, rows, context) if toolbox else None
    return data, Task(rewards, toolbox, turns, sets, held_out)


def is_grpo(settings: Settings) -> bool:
    """An evaluation keeps the objective of rows that have answers, so as to give their loss too."""
    if settings.objective or not settings.has_rewards:
        return settings.objective == "grpo"
    if settings.trains or objectives_taking(settings) == ["grpo"]:
        return True
    return _has_no_answers(settings)


def _has_no_answers(settings: Settings) -> bool:
    source = (*settings.eval_data, *settings.data)[0]
    if is_token_file(source):
        return False
    return not has_answers(source, DataConfig.of(settings.to_config()), evaluation=bool(settings.eval_data))


def _with_answers(settings: Settings, encoder: RowEncoder) -> RunData:
    try:
        return prepare(encoder)
    except InputError as error:
        if settings.teacher_model and not settings.streaming and _has_no_answers(settings) and _are_prompts(encoder):
            raise InputError(f"{error}\nOr set --lmbda 1, and the student writes the answers.") from None
        raise


def _are_prompts(encoder: RowEncoder) -> bool:
    with suppress(InputError):
        return bool(encoder.read_prompts(encoder.config.data))
    return False


def _for_a_loss(settings: Settings, encoder: RowEncoder) -> RunData | None:
    """An evaluation that was asked for rewards alone can do without a loss."""
    try:
        return _with_answers(settings, encoder)
    except InputError as error:
        if settings.objective or settings.changed(*DECLARED):
            raise
        console.notice(f"The rows are read as prompts, so there is no loss. As rows with answers: {error}")
        return None


def _evaluated(settings: Settings, data: RunData) -> list[PromptTree]:
    """Of data that is prompts alone."""
    examples = data.eval or (() if settings.trains else data.train)
    return list(prompts_of(examples, range(len(examples)))) if examples else []


def _check_evaluates(settings: Settings, data: RunData) -> None:
    if OBJECTIVES[data.objective].classifier:
        raise InputError("reward_funcs score answers, and a reward model writes none. Leave reward_funcs out.")
    if data.eval is None and settings.trains:
        raise InputError(
            f"With objective {data.objective}, reward_funcs only score evaluations. Set eval_data or eval_fraction."
        )


def _held_out_prompts(settings: Settings, data: RunData, sets: PromptSets) -> list[PromptTree]:
    """Those of the rows that the loss is evaluated on."""
    _check_evaluates(settings, data)
    parts = sets.read(settings.eval_data or settings.data, evaluation=bool(settings.eval_data))
    prompts = [tree for part in parts for tree in part]
    if settings.eval_fraction and data.eval is not None:
        origins = set(map(data.eval.origin, range(len(data.eval))))
        if not (prompts := [tree for tree in prompts if tree.row.origin in origins]):
            raise InputError("eval_fraction holds out windows of text, which are no prompts. Give eval_data instead.")
    for finding in sets.losses():
        send(finding)
    return prompts


def _checked_grpo(settings: Settings) -> GRPO:
    grpo = resolve(GRPO, settings)
    if not settings.trains:
        return replace(grpo, num_generations=settings.num_generations or 1)
    if grpo.num_generations < 2:
        raise InputError("num_generations must be at least 2 for grpo, which compares a prompt's completions.")
    if not grpo.temperature or settings.top_k == 1:
        raise InputError("grpo needs completions that differ. Set a temperature above 0, and a top_k other than 1.")
    if grpo.ref_model and not grpo.beta:
        raise InputError("ref_model has no effect in grpo without beta, the weight of the KL term.")
    for name in settings.changed("train_on", "split"):
        raise InputError(f"{name} has no effect in grpo, which trains the tokens that the model samples.")
    if settings.batch_tokens:
        raise InputError("batch_tokens cannot size a step of grpo, whose tokens are yet to be sampled. Use batch_size.")
    if settings.changed("per_device_train_batch_size", "gradient_accumulation_steps"):
        console.notice(f"A batch counts prompts, each with {grpo.num_generations} completions, unlike TRL's.")
    return grpo


def _check_layout(settings: Settings) -> None:
    divided = settings.changed(*_CANNOT_SAMPLE)
    if divided and not settings.vllm_server_base_url:
        raise InputError(
            f"With {divided[0]}, the model cannot sample its own answers. Use fsdp, or set vllm_server_base_url."
        )


def _say_unused(settings: Settings, objective: str) -> None:
    read = {field.name for field in fields(OBJECTIVES[objective])}
    unused = [name for name in settings.changed(*_SAMPLING) if name not in read]
    if settings.lmbda and settings.num_generations:
        console.notice("num_generations has no effect: the student writes one answer to a prompt.")
    elif unused and not settings.lmbda:
        console.notice(f"This run samples no answers, so these have no effect: {', '.join(unused)}.")
