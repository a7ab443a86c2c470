"""Assessing a model behind an OpenAI-compatible endpoint. It gives answers alone, so rewards score it."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean

import torch
from transformers import ByT5Tokenizer, TrainerState

from truetune import console
from truetune.config import RunConfig
from truetune.core.prompting import Prompting
from truetune.data.prompt_sets import PromptSets, PromptTree, prompts_of
from truetune.data.prompts import PromptRow
from truetune.data.row_encoder import ANY_LENGTH, RowEncoder
from truetune.data.schemas.messages import said
from truetune.data.schemas.rows import Chat, Message
from truetune.data.tokenized_sources import objective_of_labels
from truetune.distributed.world import World
from truetune.endpoint import Endpoint, EndpointError, Json
from truetune.errors import InputError
from truetune.evaluation.assessment import Assessment
from truetune.evaluation.general import PROMPTS, GeneralResults, WrittenAnswer
from truetune.evaluation.rewards import add_win_rates
from truetune.evaluation.scores import Evaluation, prompt_group
from truetune.inference.sampling import sampling_of
from truetune.notices import notice
from truetune.objectives.grpo import GRPO
from truetune.rl.rewards.scoring import Answer
from truetune.rl.rewards.task import Task, TaskCode
from truetune.runs.models.judge_model import LocalJudge
from truetune.runs.models.reward_model import RewardModel

_ROWS_AT_ONCE = 64
_GENERAL_ANSWER_LENGTH = 96
_NEED_THE_MODEL = ("tools", "environment_factory", "agent", "agent_command")


def assess_endpoint(
    url: str, role: str, served_name: str | None, config: RunConfig, baseline: Assessment | None
) -> Assessment:
    """Have an endpoint answer the held-out rows and the general prompts, and score its answers.

    Args:
        url: The endpoint's.
        role: "baseline" or "candidate", for errors.
        served_name: Which of its models to ask for. One that lists a single model needs none.
        config: The rows, the rewards and how to sample.
        baseline: The other model's assessment, if this one is the candidate.
    """
    client = _Client(Endpoint(url, f"The {role}"), role, served_name)
    task = _task(config)
    sampling = sampling_of(config.sampling, greedy=True)
    options: Json = {"max_tokens": sampling.max_completion_length, "temperature": sampling.temperature}
    if sampling.temperature:
        options["top_p"] = sampling.top_p
    prompts = [prompt for prompt in task.held_out for _ in range(config.sampling.num_generations or 1)]
    evaluation = Evaluation(leading="reward")
    finished = []
    with console.progress("answering", len(prompts)) as advance:
        for start in range(0, len(prompts), _ROWS_AT_ONCE):
            batch = prompts[start : start + _ROWS_AT_ONCE]
            answers = client.answers([_asked(prompt.row) for prompt in batch], options)
            _score(evaluation, task, batch, answers)
            finished += [answer.finished for answer in answers]
            advance(len(batch))
    _say_if_garbled(client, role, f"{len(prompts):,} rows")
    if fmean(finished) < 0.5:
        text = f"Most of the {role}'s answers are cut at max_completion_length {sampling.max_completion_length:,}."
        notice("answers_cut", text, settings=["max_completion_length"])

    if baseline:
        add_win_rates(task, baseline.evaluation, evaluation, World(torch.device("cpu")))

    length = baseline.general.answer_length if baseline else _GENERAL_ANSWER_LENGTH
    if config.data.system_prompt:
        system = [said("system", config.data.system_prompt)]
    else:
        system = []
    chats = [[*system, said("user", prompt.question)] for prompt in PROMPTS]
    answers = client.answers(chats, {"max_tokens": length, "temperature": 0})
    _say_if_garbled(client, role, f"{len(chats):,} general prompts")
    general = GeneralResults(length, {prompt.question: each for prompt, each in zip(PROMPTS, answers, strict=True)})
    return Assessment(url, evaluation, general)


class _Client:
    """Asks one of an endpoint's models."""

    def __init__(self, endpoint: Endpoint, role: str, served_name: str | None) -> None:
        self._endpoint = endpoint
        self._model = endpoint.model(served_name, f"{role}_name")["id"]
        self.garbled: list[str | list[Message]] = []  # the prompts whose answers the server could not read

    def answers(self, prompts: Sequence[str | list[Message]], options: Json) -> list[WrittenAnswer]:
        """Answer each chat, and continue each text, side by side."""
        return list(self._endpoint.map(partial(self._answer, options=options), prompts))

    def _answer(self, prompt: str | list[Message], options: Json) -> WrittenAnswer:
        try:
            if isinstance(prompt, str):
                reply = self._endpoint.post("completions", {"model": self._model, "prompt": prompt, **options})
            else:
                reply = self._endpoint.post("chat/completions", {"model": self._model, "messages": prompt, **options})
        except EndpointError as error:
            if not error.is_garbled_answer:
                raise
            self.garbled.append(prompt)
            return WrittenAnswer("", 0, finished=False)
        try:
            choice = reply["choices"][0]
            if isinstance(prompt, str):
                text = choice["text"]
            else:
                text = choice["message"]["content"] or ""
            tokens = (reply.get("usage") or {}).get("completion_tokens") or len(text.split())
            return WrittenAnswer(str(text), int(tokens), finished=choice.get("finish_reason") != "length")
        except (LookupError, TypeError, ValueError, AttributeError):
            raise EndpointError(f"{self._endpoint.url} gave no answer in OpenAI's form.") from None


def _say_if_garbled(client: _Client, role: str, asked: str) -> None:
    if client.garbled:
        text = f"The {role}'s server could not read its model's answer to {len(client.garbled):,} of {asked}."
        notice("answers_garbled", f"{text} Those count as empty.")
        client.garbled.clear()


def _task(config: RunConfig) -> Task:
    """Read the rows and load the rewards. The endpoint has its own tokenizer, so here the prompts are only bytes."""
    unusable = config.changed(*_NEED_THE_MODEL)
    if unusable:
        text = f"{unusable[0]} needs the model's weights, so it cannot score an endpoint."
        raise InputError(text, settings=unusable[:1])
    given = config.objective.objective
    config = config.updated(objective=GRPO.name, max_length=ANY_LENGTH, chat_template="plain", min_length=None)
    code = TaskCode.load(config, partial(RewardModel, config=config), partial(LocalJudge, config=config))
    for function in code.functions:
        if "completion_ids" in function.required and not function.is_built_in:
            text = f"The reward function {function.name} takes completion_ids, and an endpoint gives only text."
            raise InputError(text, settings=["reward_funcs"])
    encoder = RowEncoder.of(config, Prompting(ByT5Tokenizer(), system_prompt=config.data.system_prompt))
    # A text with a label is asked as a user's message, as it is of a local model.
    sets = PromptSets(
        encoder.with_config(objective=objective_of_labels(encoder.with_config(objective=given)) or GRPO.name)
    )
    data = sets.as_run_data(GRPO.name, 1, 0)
    examples = data.eval or data.train
    return Task.of(config, code, sets, list(prompts_of(examples, range(len(examples)))), None)


def _asked(row: PromptRow) -> str | list[Message]:
    if isinstance(row.question, Chat) and not row.tools:
        return row.messages
    if isinstance(row.prompt, str) and not row.tools:
        return row.prompt
    raise InputError(f"{row.origin} has tools or token ids, and compare sends an endpoint only chats and text.")


def _score(evaluation: Evaluation, task: Task, prompts: Sequence[PromptTree], written: Sequence[WrittenAnswer]) -> None:
    answers = []
    for prompt, answer in zip(prompts, written, strict=True):
        given = prompt.row.as_given
        assert given is not None, "a row of token ids is refused before this"
        completion = answer.text if isinstance(given, str) else [said("assistant", answer.text)]
        answers.append(Answer(prompt.row, given, completion, [], None, answer.text))
    scores = task.rewards.score(answers, TrainerState())
    for prompt, answer, rewards in zip(prompts, written, scores.rewards, strict=True):
        row = evaluation.row(prompt.row.origin, prompt_group(prompt.paths[0]))
        row.add({"reward": task.rewards.total(rewards)})
        if len(rewards) > 1:
            row.add({f"rewards/{name}": reward for name, reward in rewards.items()})
        row.prompt = prompt.row.last_message or str(prompt.row.prompt)
        row.answer = answer.text
        row.reference = prompt.row.reference
