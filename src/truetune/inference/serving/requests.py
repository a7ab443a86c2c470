"""The bodies of OpenAI's requests. A field that would change the answer, and is not built, is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from truetune.errors import InputError

MOST_CHOICES = 1024
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens", "top_logprobs"), (0,)),
    **dict.fromkeys(("repetition_penalty", "best_of"), (1,)),
    **dict.fromkeys(("logit_bias", "functions", "suffix", "echo", "ignore_eos"), ({}, [], "", False)),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "bad_words"), ([],)),
    "response_format": ({"type": "text"},),
    "parallel_tool_calls": (True,),
}
Count = Annotated[int, Field(gt=0)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class StreamOptions(BaseModel):
    include_usage: bool = False


class Request(BaseModel):
    model_config = ConfigDict(extra="allow")

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    n: Annotated[int, Field(gt=0, le=MOST_CHOICES)] = 1
    max_tokens: Count | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class ChatRequest(Request):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    logprobs: bool = False


class TextRequest(Request):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: Count = 16
    logprobs: Annotated[int, Field(ge=0, le=0)] | None = None  # how many other tokens to give


def read_request(kind: type[Request], body: Any) -> Any:
    if not isinstance(body, dict):
        raise InputError("The body must be a JSON object.")
    given = {name: value for name, value in body.items() if value is not None}
    for name, neutral in _NEUTRAL.items():
        if name in given and given[name] not in neutral:
            raise InputError(f"{name} is not supported. Leave it out.")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]}: {first['msg']}.") from None
