"""A judge behind an OpenAI-compatible endpoint."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from http import HTTPStatus
from typing import NamedTuple

from truetune.config import RewardSettings
from truetune.endpoint import Endpoint, EndpointError, Json
from truetune.notices import notice
from truetune.rl.rewards.judges.judge import JudgeModel, NoReply, Question

KEY_VARIABLE = "JUDGE_API_KEY"
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)


class _Form(NamedTuple):
    """The fields of a request that some servers refuse."""

    has_schema: bool
    is_greedy: bool
    loss: str = ""  # what doing without one means


_FORMS = (
    _Form(True, True),
    _Form(False, True, "refuses `response_format`, so the prompt asks for JSON instead"),
    _Form(True, False, "refuses a temperature of 0, so its scores may vary"),
)


class RemoteJudge(JudgeModel):
    """Sends questions side by side. No request is made until the first."""

    def __init__(self, settings: RewardSettings) -> None:
        assert settings.judge_base_url
        self.endpoint = Endpoint(
            settings.judge_base_url,
            "judge_base_url",
            key_variable=KEY_VARIABLE,
            timeout=settings.reward_timeout,
            retries_server_errors=True,
        )
        self._model = settings.judge_model
        self._form = _FORMS[0]
        self.title = f"{self._model or 'the model'} at {self.endpoint.url}"

    def identity(self, question: Question) -> str:
        return f"{self.endpoint.url} {self._model_for(question)}"

    def replies(self, questions: Sequence[Question]) -> Iterator[str | NoReply]:
        return self.endpoint.map(self._reply, questions)

    def _model_for(self, question: Question) -> str:
        return self._model or question.model or self._only_model

    @cached_property
    def _only_model(self) -> str:
        return str(self.endpoint.only_model("Name the judge with `judge_model`.")["id"])

    def _reply(self, question: Question) -> str | NoReply:
        """A request that is refused in every form, such as one that is too long, costs its own answer's score alone."""
        refusals = []
        for form in dict.fromkeys([self._form, *_FORMS]):
            try:
                answer = self.endpoint.post("chat/completions", self._body(question, form))
            except EndpointError as error:
                if error.status not in _REFUSALS:
                    raise
                refusals.append(error.said)
                continue
            if form != self._form and form.loss:
                notice("judge_request_changed", f"The judge's endpoint {form.loss}.", settings=["judge_base_url"])
            self._form = form
            return _text_of(answer)
        return NoReply(f"the endpoint refused the request: {refusals[0].rstrip('.'):.400}")

    def _body(self, question: Question, form: _Form) -> Json:
        body: Json = {"model": self._model_for(question), "messages": question.messages}
        if form.has_schema:
            schema = {"name": "judgement", "schema": question.schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        else:
            body["messages"] = question.with_format_stated()
        if form.is_greedy:
            body["temperature"] = 0
        return body | dict(question.sampling)


def _text_of(answer: Json) -> str | NoReply:
    try:
        choice = answer["choices"][0]
        text = choice["message"]["content"]
    except (LookupError, TypeError):
        return NoReply("the endpoint's answer is no chat completion")
    if choice.get("finish_reason") == "length":
        return NoReply("the reply was cut at its limit of tokens")
    if not isinstance(text, str):
        return NoReply("the reply has no text")
    return text
