"""The functions that `reward_funcs` names."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any

from truetune.code_digest import code_digest
from truetune.config import RewardSettings
from truetune.config.code import BUILT_IN_REWARDS, Code
from truetune.errors import InputError
from truetune.rl.rewards.built_in import built_in
from truetune.rl.rewards.graders.reward import GraderReward
from truetune.rl.rewards.judges.opening import JudgeSource
from truetune.rl.rewards.judges.rubric import RubricReward
from truetune.rl.rewards.row_rewards import RowReward
from truetune.rl.rewards.user_code import load_callable


class ModelReward(ABC):
    """A reward function that is a model."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """A digest of its config and weights, which this downloads."""

    @property
    @abstractmethod
    def parameters(self) -> int:
        """Their number, from its config alone."""

    @abstractmethod
    def __call__(self, prompts: list[Any], completions: list[Any], **_: object) -> list[float]: ...


OpenModel = Callable[[str], ModelReward]


@dataclass(frozen=True)
class RewardFunction:
    """One function, with its name and its weight in the reward."""

    name: str  # in metrics and logs
    function: Callable[..., Any]
    weight: float = 1.0
    digest: str = ""  # of a user's code, a grader or a rubric
    is_built_in: bool = False

    @property
    def label(self) -> str:
        if self.weight == 1:
            return self.name
        return f"{self.name} x {self.weight:g}"

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @property
    def named(self) -> list[str]:
        return [each.name for each in self._parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]

    @property
    def required(self) -> list[str]:
        return [each.name for each in self._parameters if each.name in self.named and each.default is each.empty]

    def takes(self, name: str) -> bool:
        return name in self.named or any(each.kind is each.VAR_KEYWORD for each in self._parameters)


def load_reward_functions(
    settings: RewardSettings,
    open_model: OpenModel | None = None,
    more: Sequence[RewardFunction] = (),
    judges: JudgeSource | None = None,
) -> list[RewardFunction]:
    """Return the functions of the settings and then `more`, each under a name of its own."""
    functions = []
    judges = judges or JudgeSource(settings, None)
    weights = settings.reward_weights or [1.0] * len(settings.reward_funcs)
    for code, weight in zip(settings.reward_funcs, weights, strict=True):
        name, function = _load(code, open_model, judges)
        functions.append(RewardFunction(name, function, weight, _digest(code, function), code.is_built_in))
    named: dict[str, RewardFunction] = {}
    for each in (*functions, *more):
        candidates = chain([each.name], (f"{each.name}_{number}" for number in count(2)))
        name = next(name for name in candidates if name not in named)
        named[name] = replace(each, name=name)
        if isinstance(each.function, RowReward):
            each.function.name = name
    return list(named.values())


def _digest(code: Code, function: Callable[..., Any]) -> str:
    if isinstance(function, RowReward):
        return function.digest
    if code.is_built_in or isinstance(function, ModelReward):
        return ""
    return code_digest(function)


def _load(code: Code, open_model: OpenModel | None, judges: JudgeSource) -> tuple[str, Callable[..., Any]]:
    """Turn any kind of entry into a name, and a function with TRL's arguments. No weights load."""
    if code.is_built_in:
        return code.name.partition(":")[0], built_in(code.name)
    if code.rubric is not None:
        rubric = RubricReward(code.rubric, judges.judge_for(code.name))
        return rubric.name, rubric
    if code.is_grader:
        grader = GraderReward(code.name, judges)
        return grader.name, grader
    if hasattr(code.passed, "save_pretrained"):
        raise InputError(
            f"reward_funcs: a loaded {type(code.passed).__name__} cannot be in the list. Save it and its tokenizer "
            "with save_pretrained, and name that folder.",
            settings=["reward_funcs"],
        )
    if ":" in code.name:
        return code.name.rpartition(":")[2], load_callable("reward_funcs", code)
    reason = ""
    if "/" in code.name and open_model:
        try:
            return re.sub(r"\W+", "_", Path(code.name).name), open_model(code.name)
        except InputError as error:
            reason = f" As a reward model: {error}"
    raise InputError(
        f"reward_funcs: {code.name!r:.80} is not FILE.py:NAME, MODULE:NAME, a reward model, or one of "
        f"{', '.join(BUILT_IN_REWARDS)}, judge:RUBRIC_FILE, GRADER.json.{reason}",
        settings=["reward_funcs"],
    )
