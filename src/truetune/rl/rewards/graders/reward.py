"""A grader as a reward function. A row is its `item`, and an answer its `sample`."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from truetune.data.prompts import PromptRow
from truetune.data.row_encoder import RowEncoder
from truetune.data.wording import listed_columns
from truetune.errors import InputError
from truetune.inference.tool_calls import ResponseParser
from truetune.notices import notice
from truetune.rl.rewards.final_answer import without_reasoning
from truetune.rl.rewards.graders.formula import Formula
from truetune.rl.rewards.graders.kinds import Grade, Invalid, Kind, build_kind
from truetune.rl.rewards.graders.spec import MultiGrader, read_grader
from truetune.rl.rewards.graders.templates import MissingValue, Namespaces
from truetune.rl.rewards.judges.opening import JudgeSource
from truetune.rl.rewards.row_rewards import LogMetric, RowReward, Sample


class GraderReward(RowReward):
    """Scores by the grader in a file. It has the grader's name, or else the file's."""

    def __init__(self, path: str, judges: JudgeSource) -> None:
        grader = read_grader(path)
        self.name = _metric_name(grader.name or Path(path).stem)
        self.digest = hashlib.sha256(grader.model_dump_json().encode()).hexdigest()
        self._threshold = grader.pass_threshold
        self._formula: Formula | None = None
        self._parser: ResponseParser | None = None
        self._invalid = Counter[str]()
        try:
            if isinstance(grader, MultiGrader):
                self._formula = Formula(grader.calculate_output, grader.graders)
                self._parts = {key: build_kind(part, key, judges) for key, part in grader.graders.items()}
            else:
                self._parts = {self.name: build_kind(grader, self.name, judges)}
        except InputError as error:
            text = f"reward_funcs: in the grader {path}: {error.notice.text.removesuffix('.')}."
            raise InputError(text, settings=["reward_funcs"], remedy=error.notice.remedy) from error.__cause__

    def prepare(self, rows: Sequence[PromptRow], encoder: RowEncoder) -> None:
        templates = [template for part in self._parts.values() for template in part.templates]
        variables = dict.fromkeys(variable for template in templates for variable in template.variables)
        for row in rows:
            try:
                for variable in variables:
                    if variable.namespace == "item":
                        variable.value({"item": row.columns})
            except MissingValue as missing:
                raise InputError(
                    f"{row.origin} has no {missing}, which the grader {self.name} reads. "
                    f"Its columns are {listed_columns(list(row.columns))}.",
                    settings=["reward_funcs"],
                ) from None
        if any(row.tools for row in rows):
            self._parser = ResponseParser(encoder.template)
            if not self._parser.reads_calls:
                text = f"The grader {self.name} sees no tool calls: the chat template writes them in no known form."
                notice("grader_reads_no_calls", text, settings=["chat_template"])

    def __call__(self, samples: list[Sample], log_metric: LogMetric) -> list[float | None]:
        cases: list[Namespaces] = [{"item": each.row.columns, "sample": self._fields(each)} for each in samples]
        by_part = {}
        for key, part in self._parts.items():
            if self._formula:
                name = f"{self.name}/{_metric_name(key)}"
            else:
                name = self.name
            by_part[key] = self._as_scores(name, part.grade(cases), part.lowest, samples, log_metric)
            if self._formula:
                _log_scores(name, by_part[key], log_metric)
        if self._formula:
            combined = [_combined(self._formula, by_part, place) for place in range(len(samples))]
            scores = self._as_scores(self.name, combined, Kind.lowest, samples, log_metric)
        else:
            (scores,) = by_part.values()
        if self._threshold is not None:
            passed = [None if score is None else score >= self._threshold for score in scores]
            _log_scores(f"{self.name}_passed", passed, log_metric)
        return scores

    def _fields(self, sample: Sample) -> dict[str, object]:
        """Return the `sample` namespace, in the forms of a chat completion."""
        text = without_reasoning(sample.last_turn)
        functions = [call["function"] for call in sample.tool_calls]
        if self._parser and not functions:
            text, parsed = self._parser.split_calls(text, sample.row.tools)
            functions = [{"name": call.name, "arguments": call.arguments} for call in parsed]
        calls = [_as_call(function, place) for place, function in enumerate(functions)]
        message = {"role": "assistant", "content": text, "tool_calls": calls}
        fields = {"output_text": text, "output_tools": calls, "choices": [{"index": 0, "message": message}]}
        with suppress(ValueError, RecursionError):
            return fields | {"output_json": json.loads(text)}
        return fields | {"output_json": None}

    def _as_scores(
        self, name: str, grades: list[Grade], lowest: float, samples: list[Sample], log_metric: LogMetric
    ) -> list[float | None]:
        """Count the grades that are no numbers, and say why the first invalid one is."""
        for sample, grade in zip(samples, grades, strict=True):
            log_metric(f"{name}_invalid", isinstance(grade, Invalid))
            log_metric(f"{name}_unread", grade is None)
            if not isinstance(grade, Invalid):
                continue
            self._invalid[name] += 1
            if self._invalid[name] == 1:
                notice(
                    "grader_invalid",
                    f"The grader {name} gives {lowest:g} to an answer that it cannot score, and logged/{name}_invalid "
                    f"is their share. The first is to {sample.row.origin}: {grade.cause}.",
                    settings=["reward_funcs"],
                )
        return [lowest if isinstance(grade, Invalid) else grade for grade in grades]


def _combined(formula: Formula, by_part: Mapping[str, list[float | None]], place: int) -> Grade:
    scores = {}
    for key in formula.used:
        score = by_part[key][place]
        if score is None:
            return None
        scores[key] = score
    value = formula(scores)
    if value is None:
        return Invalid(f"calculate_output has no value for {dict(sorted(scores.items()))}")
    return value


def _as_call(function: Mapping[str, object], place: int) -> dict[str, object]:
    arguments = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return {"id": f"call_{place}", "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _log_scores(name: str, scores: Sequence[float | None], log_metric: LogMetric) -> None:
    for score in scores:
        if score is not None:
            log_metric(name, score)


def _metric_name(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_")[:60] or "grader"
