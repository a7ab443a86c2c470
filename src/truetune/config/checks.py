"""Checks of single values that a setting's type cannot express."""

import re
import shlex
from collections.abc import Iterator

from truetune.config.run_config import RunConfig
from truetune.endpoint import url_problem
from truetune.notices import Notice

_STEP_COUNTS = ("warmup_steps", "decay_steps", "eval_steps", "save_steps")
_SEED_LIMIT = 2**32


def bad_values(config: RunConfig) -> list[Notice]:
    """Return a notice for each value that cannot be used."""
    return [Notice("bad_value", text, (name,)) for name, text in (*_numbers(config), *_lists_and_texts(config))]


def _numbers(config: RunConfig) -> Iterator[tuple[str, str]]:
    for name in _STEP_COUNTS:
        steps = config.value(name) or 0
        if steps > 1 and steps != int(steps):
            yield name, f"{name}: {steps} is neither a whole number of steps nor a share below 1."
    held = config.data.eval_fraction
    if held == 1 or (held > 1 and held != int(held)):
        yield (
            "eval_fraction",
            f"eval_fraction: {held:g} is neither a share below 1 nor a whole number of examples above 1.",
        )
    if config.training.seed >= _SEED_LIMIT:
        yield "seed", f"seed must be below {_SEED_LIMIT:,}."
    if config.objective.label_smoothing >= 0.5:
        yield "label_smoothing", "label_smoothing must be below 0.5: from there on, DPO learns nothing or the opposite."


def _lists_and_texts(config: RunConfig) -> Iterator[tuple[str, str]]:
    for pattern in config.adapter.trainable_parameters:
        if not pattern:
            yield "trainable_parameters", "trainable_parameters has an empty pattern, which would match every weight."
        try:
            re.compile(pattern)
        except re.error as error:
            yield "trainable_parameters", f"trainable_parameters: {pattern} is not a regular expression: {error}."
    rewards = config.rewards
    weights = len(rewards.reward_weights)
    functions = len(rewards.reward_funcs)
    if weights and functions and weights != functions:
        yield "reward_weights", f"reward_weights has {weights} weights for {functions} reward_funcs. Give one for each."
    if len(rewards.agent) > 1:
        yield "agent", "agent takes one function. For several tasks, have it look at its row."
    try:
        shlex.split(rewards.agent_command or "")
    except ValueError as error:
        yield "agent_command", f"agent_command cannot be read as a command line: {error}."
    if len(rewards.environment_factory) > 1:
        text = "environment_factory takes one factory, or one dict of them for the rows to choose from."
        yield "environment_factory", text
    for name in ("judge_base_url", "teacher_base_url"):
        url = config.value(name)
        if not url:
            continue
        problem = url_problem(url)
        if problem:
            yield name, f"{name} {problem}"
    if len(set(rewards.vllm_server_base_url)) < len(rewards.vllm_server_base_url):
        yield "vllm_server_base_url", "vllm_server_base_url names a server twice."
    if any(map(url_problem, rewards.vllm_server_base_url)):
        text = "vllm_server_base_url must be an address such as http://localhost:8000. A key goes in VLLM_API_KEY."
        yield "vllm_server_base_url", text
