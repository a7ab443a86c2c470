"""The bodies of OpenAI's requests, with vLLM's extensions. A field that is not listed here is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, Json, StrictInt, ValidationError

from truetune.errors import InputError
from truetune.inference.grammars import AnswerForm
from truetune.inference.sampling import Sampling

LARGEST_BODY = 8 << 20  # twice the text of a million tokens
MOST_CHOICES = 1024
MOST_NEW_TOKENS = 1 << 20  # of all its choices: 32 of 32,768 tokens, or 1,024 of 1,024
MOST_SCORES = 1 << 22  # log-probs in one answer
# Fields that are not built, and the values with which they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("functions", "bad_words", "documents"), ([],)),
    "use_beam_search": (False,),
    **dict.fromkeys(("best_of", "length_penalty"), (1,)),
    "suffix": ("",),
    "priority": (0,),
    "modalities": (["text"],),
}
# Names that a client gives its request, and a provider's records and prices. They ask nothing of the answer.
_LABELS = (
    *("model", "user", "metadata", "safety_identifier", "prompt_cache_key", "request_id"),
    *("store", "service_tier", "prompt_cache_retention"),
)
_INSTEAD = {
    "functions": "Use tools.",
    "function_call": "Use tool_choice.",
    "chat_template": "The model is prompted as it was trained.",
}
Count = Annotated[int, Field(gt=0)]
Alternatives = Annotated[int, Field(ge=0, le=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
GivenSchema = dict[str, Any] | Json[dict[str, Any]]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class Body(BaseModel):
    """An object in a request."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StreamOptions(Body):
    """A request's `stream_options`."""

    include_usage: bool | None = False
    include_obfuscation: Literal[False] | None = False
    continuous_usage_stats: Literal[False] | None = False


class NamedSchema(Body):
    """The `json_schema` of a `response_format`."""

    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool | None = False


class ResponseFormat(Body):
    """A request's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def form(self) -> AnswerForm:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InputError("response_format: json_schema goes with the type json_schema, and with no other.")
        if self.json_schema:
            return AnswerForm(schema=self.json_schema.json_schema, is_strict=bool(self.json_schema.strict))
        if self.type == "json_object":
            return AnswerForm(schema={"type": "object"})
        return AnswerForm()


class StructuredOutputs(Body):
    """vLLM's `structured_outputs`."""

    json_schema: GivenSchema | None = Field(None, alias="json")
    json_object: bool | None = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class Request(Body):
    """The fields that chats and completions share."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    n: Annotated[int, Field(gt=0, le=MOST_CHOICES)] = 1
    seed: int | None = None
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    allowed_token_ids: TokenIds = []
    min_tokens: Annotated[int, Field(ge=0)] = 0
    stop: Stop | Annotated[list[Stop], Field(max_length=32, fail_fast=True)] = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: GivenSchema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    echo: bool = False
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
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

    def form(self) -> AnswerForm:
        """Return what the answer's text must be, whichever field says so."""
        structured = self.structured_outputs
        forms = [self.response_format.form(), AnswerForm(schema={"type": "object"} if structured.json_object else None)]
        forms += [AnswerForm(schema=schema) for schema in (structured.json_schema, self.guided_json)]
        forms += [AnswerForm(regex=regex) for regex in (structured.regex, self.guided_regex)]
        forms += [AnswerForm(choices=choices or ()) for choices in (structured.choice, self.guided_choice)]
        forms += [AnswerForm(grammar=grammar) for grammar in (structured.grammar, self.guided_grammar)]
        given = [form for form in forms if form.shapes_content]
        if len(given) > 1:
            raise InputError("A request can give its answer one form: a schema, a regex, choices or a grammar.")
        return given[0] if given else AnswerForm()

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


class FunctionName(Body):
    """The function of a `tool_choice`."""

    name: str


class NamedTool(Body):
    """A `tool_choice` that names a function."""

    type: Literal["function"]
    function: FunctionName


class ChatRequest(Request):
    """The body of /v1/chat/completions."""

    messages: Annotated[Objects, Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    tools: Objects = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    verbosity: str = "medium"
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: Literal[False] = False
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs: true.")
        return self.top_logprobs if self.logprobs else None


class TextRequest(Request):
    """The body of /v1/completions."""

    # Without `fail_fast`, each entry of a list leaves an error for every form that it does not have.
    prompt: (
        str | TokenIds | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    max_tokens: Annotated[int, Field(ge=0)] = 16
    add_special_tokens: bool = True
    logprobs: Alternatives | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        """Each is a string or a list of token ids."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        several = [each for each in self.prompt if not isinstance(each, int)]
        return several or [[each for each in self.prompt if isinstance(each, int)]]


class TokensRequest(Body):
    """The body of /detokenize."""

    tokens: TokenIds


SomeBody = TypeVar("SomeBody", bound=Body)


def read_request(kind: type[SomeBody], body: object) -> SomeBody:
    """Check a request's body, or refuse it with the cause."""
    if not isinstance(body, dict):
        raise InputError("The body must be a JSON object.")
    given = {
        name: value
        for name, value in body.items()
        if value is not None and name not in _LABELS and value not in _NEUTRAL.get(name, ())
    }
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        if first["type"] != "extra_forbidden":
            raise InputError(f"{name}: {first['msg']}.") from None
        path = ".".join(map(str, first["loc"]))
        raise InputError(f"{path:.200} is not supported. {_INSTEAD.get(name, 'Leave it out.')}") from None
