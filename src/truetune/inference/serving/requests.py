"""The bodies of OpenAI's requests. A field that would change the answer, and is not built, is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from truetune.errors import InputError
from truetune.inference.sampling import Sampling

LARGEST_BODY = 8 << 20  # twice the text of a million tokens
MOST_CHOICES = 1024
MOST_NEW_TOKENS = 1 << 20  # of all its choices: 32 of 32,768 tokens, or 1,024 of 1,024
# Fields that are not built, and the values with which they change nothing.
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
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]


class StreamOptions(BaseModel):
    """A request's `stream_options`."""

    include_usage: bool = False


class Request(BaseModel):
    """The fields that chats and completions share."""

    model_config = ConfigDict(extra="allow")

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    n: Annotated[int, Field(gt=0, le=MOST_CHOICES)] = 1
    max_tokens: Count | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=32, fail_fast=True)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def stops(self) -> list[str]:
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop

    def sampling(self, max_tokens: int) -> Sampling:
        if self.top_p == 0:  # to OpenAI, that keeps the likeliest token
            return Sampling(max_tokens, self.temperature, top_k=1)
        return Sampling(max_tokens, self.temperature, self.top_p, max(self.top_k, 0))

    def check_size(self, prompts: int, max_tokens: int) -> None:
        """Refuse a request for too much. A lone completion is bounded by the model's context."""
        choices = prompts * self.n
        if choices > MOST_CHOICES:
            raise InputError(f"A request can ask for {MOST_CHOICES:,} completions at most.")
        if choices > 1 and choices * max_tokens > MOST_NEW_TOKENS:
            raise InputError(
                f"A request can ask for {MOST_NEW_TOKENS:,} new tokens at most, and this one has {choices:,} "
                f"completions of up to {max_tokens:,}. Lower n or max_tokens, or send several requests."
            )


class ChatRequest(Request):
    """The body of /v1/chat/completions."""

    messages: Annotated[Objects, Field(min_length=1)]
    max_completion_tokens: Count | None = None
    tools: Objects = []
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    logprobs: bool = False


class TextRequest(Request):
    """The body of /v1/completions."""

    # Without each entry of a list leaves an error for every form that it does not have.
    prompt: (
        str | TokenIds | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    max_tokens: Count = 16
    logprobs: Annotated[int, Field(ge=0, le=0)] | None = None  # how many other tokens to give

    @property
    def prompts(self) -> list[Any]:
        """Each is a string or a list of token ids."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        if is_one:
            return [self.prompt]
        return list(self.prompt)


SomeRequest = TypeVar("SomeRequest", bound=Request)


def read_request(kind: type[SomeRequest], body: object) -> SomeRequest:
    """Check a request's body, or refuse it with the cause."""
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
