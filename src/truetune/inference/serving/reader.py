"""From a request's body to what the model is asked: prompts, a way of sampling, and the choices that collect tokens."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from truetune.core.prompting import PromptTokens
from truetune.data.rendering.template import Tools
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.images import chat_with_images
from truetune.data.schemas.messages import read_tools
from truetune.data.schemas.rows import Chat, Document, Tokens
from truetune.endpoint import Json
from truetune.errors import InputError
from truetune.inference.grammars import AnswerForm, Grammar, Grammars
from truetune.inference.reasoning import prompt_end
from truetune.inference.sampling import Key, Prompt, Sampling
from truetune.inference.serving.choices import ChatChoice, ChatReading, Choice, Showing, TextChoice
from truetune.inference.serving.logprobs import LogProbs, TokenBytes
from truetune.inference.serving.requests import (
    MOST_SCORES,
    ChatRequest,
    NamedTool,
    Request,
    TextRequest,
    TokensRequest,
    read_request,
)
from truetune.inference.steering import Rules, Steering
from truetune.inference.text import completion_text
from truetune.inference.tool_calls import ResponseParser
from truetune.notices import notice

SomeRequest = TypeVar("SomeRequest", bound=Request)


@dataclass(frozen=True)
class Asked:
    """A request that has been read."""

    request: Request
    prompts: list[Prompt]
    sampling: Sampling
    choices: Sequence[Choice]  # `n` for each prompt
    logprobs: LogProbs
    prompt_alternatives: int | None  # if given, the prompts' own tokens are scored
    writes: bool = True  # False for `max_tokens: 0`


class RequestReader:
    """Reads requests for one model, on one thread at a time. It needs no weights.

    Args:
        encoder: Prompts the model as a chat model.
        stop_token_ids: Those that end an answer, besides the template's.
        default_length: The `max_tokens` of a chat that gives none.
    """

    def __init__(self, encoder: RowEncoder, stop_token_ids: Iterable[int], default_length: int) -> None:
        self.stop_token_ids = frozenset([*stop_token_ids, *encoder.stop_token_ids])
        self.encoder = encoder
        self._tokenizer = encoder.tokenizer
        self._default_length = default_length
        self._parser = ResponseParser(encoder.template)
        self._grammars = Grammars(encoder.template, self._parser, self.stop_token_ids)
        self._token_bytes = TokenBytes(encoder.tokenizer)
        self._unused_said: set[str] = set()

    def chat(self, body: object) -> Asked:
        """Read the body of /v1/chat/completions."""
        request = self._request(ChatRequest, body)
        if request.verbosity != "medium":
            self._say_unused("verbosity")
        max_tokens = request.max_completion_tokens or request.max_tokens or self._default_length
        request.check_size(1, max_tokens)
        tools = _offered_tools(request)
        prompt, answer_start = self._chat_prompt(request, tools)
        if tools and not self._parser.reads_calls:
            raise InputError("tools: this model's chat template writes calls in a form that truetune cannot read.")
        before = prompt.ids[:answer_start]
        begun = completion_text(self._tokenizer, before, prompt.ids[answer_start:])
        reading = ChatReading(self._parser, tools, prompt_end(self._tokenizer, before), begun, request.echo)
        form = _with_tools(request.form(), request, tools)
        if begun and form != AnswerForm():
            raise InputError("An answer that has begun cannot be held to a schema, a grammar or a tool_choice.")
        if request.echo and not begun:
            raise InputError("echo gives back the start of an answer, and this chat does not end with one.")
        if prompt.images and request.prompt_logprobs is not None:
            raise InputError("prompt_logprobs cannot be given for a chat with images.")
        showing = self._showing(request, request.logprobs)
        choices = [ChatChoice(index, prompt.ids, showing, reading) for index in range(request.n)]
        sampling = replace(request.sampling(max_tokens), alternatives=request.alternatives)
        grammar = self._grammar(form, reading.prompt_end)
        return self._asked(request, [prompt], sampling, choices, grammar, request.prompt_logprobs)

    def text(self, body: object) -> Asked:
        """Read the body of /v1/completions."""
        request = self._request(TextRequest, body)
        if not request.max_tokens and not request.echo:
            raise InputError("max_tokens must be at least 1, unless echo is true.")
        request.check_size(len(request.prompts), request.max_tokens)
        prompts = [self._text_prompt(given, request.add_special_tokens) for given in request.prompts]
        showing = self._showing(request, request.logprobs is not None)
        choices: list[Choice] = []
        for given, prompt in zip(request.prompts, prompts, strict=True):
            echo = None
            if request.echo:
                if isinstance(given, str):
                    echo = given
                else:
                    echo = completion_text(self._tokenizer, [], given)
            choices += [TextChoice(len(choices) + at, prompt.ids, showing, echo) for at in range(request.n)]
        prompt_alternatives = request.prompt_logprobs
        if request.echo and request.logprobs is not None:
            if prompt_alternatives not in (None, request.logprobs):
                raise InputError("With echo, logprobs and prompt_logprobs must be equal.")
            prompt_alternatives = request.logprobs
        sampling = replace(request.sampling(request.max_tokens or 1), alternatives=request.logprobs)
        asked = self._asked(
            request, prompts, sampling, choices, self._grammar(request.form(), None), prompt_alternatives
        )
        return replace(asked, writes=request.max_tokens > 0)

    def tokenize(self, body: object) -> Json:
        """Answer vLLM's /tokenize with the tokens that the same chat or prompt would be asked with."""
        if isinstance(body, dict) and "messages" in body:
            chat = read_request(ChatRequest, body)
            ids = self._chat_prompt(chat, _offered_tools(chat))[0].ids
        else:
            text = read_request(TextRequest, body)
            if not isinstance(text.prompt, str):
                raise InputError("prompt must be a string.")
            ids = self._text_tokens(text.prompt, text.add_special_tokens)
        return {"count": len(ids), "max_model_len": self.encoder.context, "tokens": ids}

    def detokenize(self, body: object) -> Json:
        """Answer vLLM's /detokenize."""
        tokens = read_request(TokensRequest, body).tokens
        self._check_ids("tokens", tokens)
        return {"prompt": completion_text(self._tokenizer, [], tokens)}

    def _request(self, kind: type[SomeRequest], body: object) -> SomeRequest:
        request = read_request(kind, body)
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self._check_ids(name, getattr(request, name))
        return request

    def _say_unused(self, field: str) -> None:
        """A program that was written for another model sends its hints with every request, so this is said once."""
        if field not in self._unused_said:
            self._unused_said.add(field)
            notice("request_field_unused", f"A request's {field} is not used: the chat template has no such control.")

    def _chat_prompt(self, request: ChatRequest, tools: Tools) -> tuple[PromptTokens, int]:
        """Return the prompt, and where in it the answer starts: before its end, if the request has begun it."""
        chat = chat_with_images(request.messages)
        if not all(isinstance(image, bytes) for image in chat.images):
            raise InputError("An image must be a data URL. The server reads no file for a client.")
        if chat.images and any(_asks_low_detail(message) for message in request.messages):
            raise InputError("An image's detail cannot be low: the model's own processor sizes it.")
        variables = self._effort_variables(request.reasoning_effort) | request.chat_template_kwargs
        unheeded = self.encoder.template.unheeded(variables)
        if unheeded:
            text = f"chat_template_kwargs: this model's chat template never reads {unheeded[0]!r:.60}. Leave it out."
            raise InputError(text)

        def encode(messages: list[Json], continues: bool = False) -> PromptTokens:
            return self.encoder.chat_prompt(messages, tools, variables, with_images=True, continues=continues)

        if not _continues(request, chat):
            prompt = encode(request.messages)
            return prompt, len(prompt.ids)
        asking = encode(request.messages[:-1])
        last = chat.messages[-1]
        if not (last["content"].strip() or "reasoning_content" in last):
            return asking, len(asking.ids)
        return encode(request.messages, continues=True), len(asking.ids)

    def _effort_variables(self, effort: str | None) -> Json:
        """Return `reasoning_effort` in the template's own terms. Some can only turn reasoning off."""
        if not effort:
            return {}
        read = self.encoder.template.variable_names
        if "reasoning_effort" in read:
            return {"reasoning_effort": effort}
        if "enable_thinking" in read:
            return {"enable_thinking": effort != "none"}
        if effort != "none" or "<think>" in self._tokenizer.get_chat_template():
            self._say_unused("reasoning_effort")
        return {}

    def _text_prompt(self, given: str | list[int], add_special_tokens: bool) -> PromptTokens:
        if not isinstance(given, str):
            return self.encoder.prompt(Tokens(given, None))
        prompt = self.encoder.prompt(Document(given))
        if add_special_tokens:
            return prompt
        return self.encoder.prompt(Tokens(self.encoder.text.encode(given), None))

    def _text_tokens(self, text: str, add_special_tokens: bool) -> list[int]:
        """A text that is only counted may be longer than the model's context."""
        encoder = self.encoder.text
        if add_special_tokens:
            return encoder.start_of_document(text, len(text.encode(errors="replace")))
        return encoder.encode(text)

    def _showing(self, request: Request, gives_logprobs: bool) -> Showing:
        text = self.encoder.text
        special = [token for marker, token in text.marker_ids.items() if marker in text.special]
        return Showing(
            self._tokenizer,
            request.stops,
            keeps_stop=request.include_stop_str_in_output,
            hidden_ids=frozenset(special if request.skip_special_tokens else ()),
            logprobs=self._logprobs(request) if gives_logprobs else None,
            token_ids=request.return_token_ids,
        )

    def _logprobs(self, request: Request) -> LogProbs:
        return LogProbs(self._token_bytes, request.return_tokens_as_token_ids)

    def _grammar(self, form: AnswerForm, chat_end: str | None) -> Grammar | None:
        if form == AnswerForm():
            return None
        return self._grammars.compile(form, chat_end)

    def _asked(
        self,
        request: Request,
        encoded: list[PromptTokens],
        sampling: Sampling,
        choices: Sequence[Choice],
        grammar: Grammar | None,
        prompt_alternatives: int | None,
    ) -> Asked:
        if request.stream and request.prompt_logprobs is not None:
            raise InputError("prompt_logprobs cannot be streamed.")
        if request.ignore_eos and grammar:
            raise InputError("ignore_eos cannot go with a schema or a grammar, which end the answer.")
        stops = frozenset(request.stop_token_ids).union(() if request.ignore_eos else self.stop_token_ids)
        rules = Rules(
            grammar=grammar,
            allowed_token_ids=tuple(request.allowed_token_ids),
            logit_bias=request.logit_bias,
            min_tokens=request.min_tokens,
            repetition_penalty=request.repetition_penalty,
            frequency_penalty=request.frequency_penalty,
            presence_penalty=request.presence_penalty,
            min_p=request.min_p,
        )
        seed = secrets.randbits(62) if request.seed is None else request.seed
        prompts = []
        for row, tokens in enumerate(encoded, 1):
            guided = range(request.n if rules != Rules() else 0)
            guides = {index: Steering(rules, tokens.ids, stops, sampling.temperature) for index in guided}
            prompts.append(Prompt(tokens.ids, request.n, Key(seed, 1, row), images=tokens.images, guides=guides))
        self._check_scores(prompts, sampling, prompt_alternatives)
        sampling = replace(sampling, stop_token_ids=stops)
        return Asked(request, prompts, sampling, choices, self._logprobs(request), prompt_alternatives)

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        vocabulary = self.encoder.vocabulary
        for token in ids:
            if not 0 <= token < vocabulary:
                raise InputError(f"{name}: token id {token} is outside the vocabulary of {vocabulary:,}.")

    def _check_scores(self, prompts: list[Prompt], sampling: Sampling, prompt_alternatives: int | None) -> None:
        scores = 0
        for prompt in prompts:
            if sampling.alternatives:
                scores += prompt.count * sampling.limit_for(prompt, self.encoder.context) * sampling.alternatives
            if prompt_alternatives is not None:
                scores += prompt.count * len(prompt.ids) * (prompt_alternatives + 1)
        if scores > MOST_SCORES:
            raise InputError(f"A request can ask for {MOST_SCORES:,} log-probs at most, and this one has {scores:,}.")


def _asks_low_detail(message: Json) -> bool:
    parts = []
    if isinstance(message.get("content"), list):
        parts = message["content"]
    images = [part.get("image_url") for part in parts if isinstance(part, dict)]
    return any(isinstance(image, dict) and image.get("detail") == "low" for image in images)


def _offered_tools(request: ChatRequest) -> Tools:
    if request.tool_choice == "none":
        return None
    tools = read_tools(request.tools)
    if not tools and request.tool_choice != "auto":
        raise InputError("tool_choice asks for a call, and the request has no tools.")
    return tools


def _with_tools(form: AnswerForm, request: ChatRequest, tools: Tools) -> AnswerForm:
    """Add the calls that a grammar must allow or force. Calls that nothing constrains need no grammar."""
    functions = [tool["function"] for tool in tools or ()]
    choice = request.tool_choice
    if isinstance(choice, NamedTool):
        named = [function for function in functions if function["name"] == choice.function.name]
        if not named:
            raise InputError(f"tool_choice names {choice.function.name!r:.80}, which is not among the tools.")
        return AnswerForm(tools=named, must_call=True, one_call=True)
    one_call = not request.parallel_tool_calls
    if choice == "required":
        return AnswerForm(tools=functions, must_call=True, one_call=one_call)
    if functions and (form.shapes_content or one_call or any(function.get("strict") for function in functions)):
        return replace(form, tools=functions, one_call=one_call)
    return form


def _continues(request: ChatRequest, chat: Chat) -> bool:
    """Return whether the last message is an answer to go on with. By default, an assistant's is."""
    last = chat.messages[-1]
    continues = request.continue_final_message
    if continues is None:
        continues = last["role"] == "assistant" and not request.add_generation_prompt
    if continues and (last["role"] != "assistant" or "tool_calls" in last):
        raise InputError("Only an assistant's text can be continued, and the last message is not that.")
    if request.add_generation_prompt == continues:
        raise InputError("One of add_generation_prompt and continue_final_message must be true, and the other false.")
    return continues
