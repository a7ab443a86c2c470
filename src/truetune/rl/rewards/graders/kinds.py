"""How each type of grader scores. A grade is a number, `Invalid`, or None where a judge could not be read."""

import inspect
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from truetune.errors import InputError
from truetune.notices import notice
from truetune.rl.rewards.graders import spec
from truetune.rl.rewards.graders.similarity import cosine_similarity, text_similarity
from truetune.rl.rewards.graders.templates import MissingValue, Namespaces, Template
from truetune.rl.rewards.judges.judge import Question
from truetune.rl.rewards.judges.opening import JudgeSource
from truetune.rl.rewards.judges.quoting import IS_DATA, between_tags, code_for, without_control_tokens
from truetune.rl.rewards.judges.remote import RemoteJudge
from truetune.rl.rewards.judges.replies import read_label, read_score, reply_schema
from truetune.rl.rewards.user_code import describe, run_source

_TEXT = {"type": "string"}
_STEPS = {"type": "array", "items": reply_schema(description=_TEXT, conclusion=_TEXT)}
_CHECKS: dict[str, Callable[[str, str], bool]] = {
    "eq": lambda text, reference: text == reference,
    "ne": lambda text, reference: text != reference,
    "neq": lambda text, reference: text != reference,
    "like": lambda text, reference: reference in text,
    "ilike": lambda text, reference: reference.casefold() in text.casefold(),
}
Filled = TypeVar("Filled")


@dataclass(frozen=True)
class Invalid:
    """An answer that the grader cannot score through the answer's own fault. As in OpenAI's service, it gets 0."""

    cause: str


Grade = float | Invalid | None


class Kind(ABC):
    """One grader that is no multi grader.

    Attributes:
        templates: All that it fills in.
        reads_everything: Whether it may read any part of a row or a sample, and not its templates' alone.
        lowest: What an invalid answer gets.
    """

    templates: Sequence[Template] = ()
    reads_everything = False
    lowest = 0.0

    @abstractmethod
    def grade(self, cases: Sequence[Namespaces]) -> list[Grade]: ...


class _Templated(Kind, Generic[Filled]):
    """Scores together all the answers that have the values which its templates name."""

    def grade(self, cases: Sequence[Namespaces]) -> list[Grade]:
        grades: dict[int, Grade] = {}
        filled: dict[int, Filled] = {}
        for place, case in enumerate(cases):
            try:
                filled[place] = self._fill(case)
            except MissingValue as missing:
                grades[place] = Invalid(f"it has no {missing}")
        grades |= dict(zip(filled, self._scores(list(filled.values())), strict=True))
        return [grades[place] for place in range(len(cases))]

    @abstractmethod
    def _fill(self, case: Namespaces) -> Filled: ...

    @abstractmethod
    def _scores(self, filled: list[Filled]) -> Sequence[float | None]: ...


class _Comparison(_Templated[tuple[str, str]]):
    """`string_check` and `text_similarity`."""

    def __init__(self, grader: spec.StringCheck | spec.TextSimilarity, name: str, judges: JudgeSource) -> None:
        self.templates = [Template(grader.input), Template(grader.reference)]
        if isinstance(grader, spec.StringCheck):
            check = _CHECKS[grader.operation]
            self._compare = lambda pairs: [float(check(*pair)) for pair in pairs]
        elif grader.evaluation_metric != "cosine":
            self._compare = text_similarity(grader.evaluation_metric)
        elif judges.settings.judge_base_url:
            model = judges.judge_for(name).model
            assert isinstance(model, RemoteJudge)
            self._compare = partial(cosine_similarity, model.endpoint)
        else:
            raise InputError("cosine needs embeddings", remedy="Set `judge_base_url` to an endpoint that gives them.")

    def _fill(self, case: Namespaces) -> tuple[str, str]:
        text, reference = self.templates
        return text.fill(case), reference.fill(case)

    def _scores(self, filled: list[tuple[str, str]]) -> Sequence[float | None]:
        return self._compare(filled)


class _Judged(_Templated[Question]):
    """What `score_model` and `label_model` share. `result` is the schema of the judge's conclusion."""

    def __init__(self, grader: spec.ModelGrader, name: str, judges: JudgeSource, result: dict[str, object]) -> None:
        self.templates = [Template(message.text()) for message in grader.input]
        # Most chat templates know `system` alone.
        self._roles = [message.role.replace("developer", "system") for message in grader.input]
        self._schema = reply_schema(steps=_STEPS, result=result)
        self._model = grader.model
        if grader.sampling_params:
            self._sampling = grader.sampling_params.model_dump(exclude_none=True)
        else:
            self._sampling = {}
        if "max_completions_tokens" in self._sampling:
            self._sampling["max_completion_tokens"] = self._sampling.pop("max_completions_tokens")
        self.judge = judges.judge_for(name)
        chosen = judges.settings.judge_model
        if chosen and grader.model not in (None, chosen):
            text = f"The grader {name} names the model {grader.model}, and {chosen} judges in its place."
            notice("judge_replaced", text, settings=["judge_model"])

    def _fill(self, case: Namespaces) -> Question:
        """What the model wrote stands between tags, or it could pass for a part of the grader's own prompt."""
        code = code_for(template.fill(case) for template in self.templates)
        as_answer = partial(between_tags, "answer", code)
        messages = []
        for role, template in zip(self._roles, self.templates, strict=True):
            messages.append({"role": role, "content": template.fill(case, without_control_tokens, as_answer)})
        fenced = [message for message in messages if code in message["content"]]
        if fenced:
            fenced[-1]["content"] += f"\n\n{IS_DATA.format(code=code)}"
        return Question(messages, self._schema, self._model, self._sampling)


class _ScoreModel(_Judged):
    def __init__(self, grader: spec.ScoreModel, name: str, judges: JudgeSource) -> None:
        self._least, self._most = grader.range or (0.0, 1.0)
        if self._least >= self._most:
            raise InputError("range must go from a lower number to a higher one")
        self.lowest = min(self._least, 0.0)  # or an invalid answer would beat a poor one
        super().__init__(grader, name, judges, {"type": "number"})

    def _scores(self, filled: list[Question]) -> Sequence[float | None]:
        scores = self.judge.ask(filled, read_score)
        return [None if score is None else min(max(score, self._least), self._most) for score in scores]


class _LabelModel(_Judged):
    def __init__(self, grader: spec.LabelModel, name: str, judges: JudgeSource) -> None:
        unknown = set(grader.passing_labels) - set(grader.labels)
        if unknown:
            raise InputError(f"passing_labels has {min(unknown)!r:.80}, which is not among labels")
        self._labels = grader.labels
        self._passing = grader.passing_labels
        super().__init__(grader, name, judges, {"type": "string", "enum": grader.labels})

    def _scores(self, filled: list[Question]) -> Sequence[float | None]:
        labels = self.judge.ask(filled, partial(read_label, labels=self._labels))
        return [None if label is None else float(label in self._passing) for label in labels]


class _Python(Kind):
    """Calls `grade(sample, item)`, in this process and within `reward_timeout`, as any reward function is called."""

    reads_everything = True

    def __init__(self, grader: spec.PythonGrader, name: str) -> None:
        try:
            module = run_source(f"{name}.source", grader.source.encode())
        except (Exception, SystemExit) as error:
            raise InputError(f"its source cannot be run: {describe(error)}") from error
        try:
            inspect.signature(module.grade).bind({}, {})
        except (AttributeError, TypeError):
            raise InputError("its source must define a function grade(sample, item)") from None
        self._grade = module.grade

    def grade(self, cases: Sequence[Namespaces]) -> list[Grade]:
        return [self._one(case) for case in cases]

    def _one(self, case: Namespaces) -> Grade:
        try:
            score = self._grade(deepcopy(case["sample"]), deepcopy(case["item"]))
        except ImportError:  # no answer is to blame for that
            raise
        except Exception as error:
            return Invalid(f"grade raised {describe(error)}")
        if hasattr(score, "tolist"):
            score = score.tolist()
        if not isinstance(score, numbers.Real) or not math.isfinite(score):
            return Invalid(f"grade returned {score!r:.60}")
        return float(score)


def build_kind(grader: spec.SingleGrader, name: str, judges: JudgeSource) -> Kind:
    """Check a grader's templates and settings, and return what scores by it. A `python` grader's source runs."""
    if isinstance(grader, spec.ScoreModel):
        return _ScoreModel(grader, name, judges)
    if isinstance(grader, spec.LabelModel):
        return _LabelModel(grader, name, judges)
    if isinstance(grader, spec.PythonGrader):
        return _Python(grader, name)
    return _Comparison(grader, name, judges)
