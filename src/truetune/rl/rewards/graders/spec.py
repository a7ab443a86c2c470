"""A grader's JSON, with the fields of OpenAI's API reference."""

import json
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from truetune.errors import InputError
from truetune.rl.rewards.row_rewards import read_reward_file

SimilarityMetric = Literal[
    "fuzzy_match", "bleu", "gleu", "meteor", "cosine", "rouge_1", "rouge_2", "rouge_3", "rouge_4", "rouge_5", "rouge_l"
]


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class _Grader(_Fields):
    name: str | None = None
    pass_threshold: float | None = None  # of OpenAI's evals. It never changes the score.
    # An eval's stored criteria have these, which decide nothing.
    id: str | None = None
    grdr_id: str | None = None
    inactive_at: int | None = None


class StringCheck(_Grader):
    type: Literal["string_check"]
    input: str
    reference: str
    operation: Literal["eq", "ne", "neq", "like", "ilike"]  # the guide has `neq` for the reference's `ne`


class TextSimilarity(_Grader):
    type: Literal["text_similarity"]
    input: str
    reference: str
    evaluation_metric: SimilarityMetric


class _Part(BaseModel):
    type: str
    text: str | None = None


class InputMessage(_Fields):
    type: Literal["message"] | None = None
    role: Literal["user", "assistant", "system", "developer"]
    content: str | _Part | list[str | _Part]

    def text(self) -> str:
        """Return its parts as one template."""
        if isinstance(self.content, list):
            parts = self.content
        else:
            parts = [self.content]
        texts = []
        for part in parts:
            if isinstance(part, str):
                texts.append(part)
            elif part.text is None:
                raise InputError(f"its input has a part of type {part.type!r:.40}, and a judge reads text alone")
            else:
                texts.append(part.text)
        return "\n".join(texts)


class SamplingParams(_Fields):
    max_completions_tokens: int | None = Field(None, gt=0)
    reasoning_effort: str | None = None
    seed: int | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)


class ModelGrader(_Grader):
    model: str | None = None
    input: list[InputMessage] = Field(min_length=1)
    sampling_params: SamplingParams | None = None


class ScoreModel(ModelGrader):
    type: Literal["score_model"]
    range: tuple[float, float] | None = None


class LabelModel(ModelGrader):
    type: Literal["label_model"]
    labels: list[str] = Field(min_length=1)
    passing_labels: list[str] = Field(min_length=1)


class PythonGrader(_Grader):
    type: Literal["python"]
    source: str
    image_tag: str | None = None


SingleGrader = StringCheck | TextSimilarity | ScoreModel | LabelModel | PythonGrader


class MultiGrader(_Grader):
    type: Literal["multi"]
    graders: dict[str, Annotated[SingleGrader, Field(discriminator="type")]] = Field(min_length=1)
    calculate_output: str


GraderSpec = SingleGrader | MultiGrader


def read_grader(path: str) -> GraderSpec:
    """Read a file that holds a grader, a request with one under `grader`, or a reinforcement fine-tuning job."""
    try:
        found = json.loads(read_reward_file(path))
    except json.JSONDecodeError as error:
        raise grader_error(path, f"line {error.lineno} is not valid JSON: {error.msg}") from None
    except RecursionError:
        raise grader_error(path, "it is nested too deeply") from None
    for key in ("method", "reinforcement", "grader"):
        if isinstance(found, dict) and isinstance(found.get(key), dict):
            found = found[key]
    if not isinstance(found, dict) or "type" not in found:
        raise grader_error(path, "it holds no grader, which is one object with a `type` such as string_check")
    try:
        return TypeAdapter(Annotated[GraderSpec, Field(discriminator="type")]).validate_python(found)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "type"
        raise grader_error(path, f"{place:.200}: {problem['msg']:.300}") from None


def runs_python(spec: GraderSpec) -> bool:
    """Return whether to load the grader is to run its author's code."""
    if isinstance(spec, MultiGrader):
        return any(map(runs_python, spec.graders.values()))
    return isinstance(spec, PythonGrader)


def grader_error(path: str, problem: str) -> InputError:
    return InputError(f"reward_funcs: in the grader {path}, {problem}.", settings=["reward_funcs"])
