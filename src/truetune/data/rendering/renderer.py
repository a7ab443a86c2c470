"""A row to the token paths of its tree, and a question to its prompt."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from truetune.core.prompting import PromptTokens
from truetune.core.tree import CHOSEN, REJECTED, TokenPath, Tree, shared_length
from truetune.data.images.placing import ChatImages
from truetune.data.rendering import long_chats
from truetune.data.rendering.chat_templates import need_eos
from truetune.data.rendering.prerendered import Prerendered
from truetune.data.rendering.special_tokens import Guard
from truetune.data.rendering.template import Template
from truetune.data.rendering.turns import Turns
from truetune.data.schemas.messages import check_size, said, system_text
from truetune.data.schemas.remarks import note, unused
from truetune.data.schemas.rows import BadRow, Chat, Document, Dropped, Message, Pair, Row, Tokens, TooLong
from truetune.data.tokenizers.encoder import TextEncoder

_SILENT_USER = said("user", "")
_STAND_IN_ANSWER = said("assistant", "Answer")
_SHORTER_CHATS = "split the chat, or set `train_on=last`"


@dataclass(frozen=True)
class Options:
    """The settings that decide a row's tokens."""

    max_length: int
    too_long: str
    train_on: str
    chosen_only: bool  # SFT on preference data
    vocabulary: int
    classifier: bool = False  # the model reads each whole chat, and scores its last token
    whole_text: bool = False  # a text is an example, and not a document that is cut into windows
    min_length: int = 0


@dataclass
class Rendered:
    """A row's tree, and what was noticed while it was made."""

    tree: Tree = Tree(())
    truncated: bool = False
    stops: set[int] = field(default_factory=set)  # the trained tokens that end a turn
    system_texts: set[str] = field(default_factory=set)  # of its chats; empty text for one that has none
    typed: set[str] = field(default_factory=set)  # special tokens that its messages spell out


class _Turn(NamedTuple):
    """One answer to train, as text."""

    prompt: str
    answer: str
    follows_user: bool
    ends: bool = True  # False for an answer that was cut short


class Renderer:
    """Renders rows with one template and one set of options. Text and tokens need no template."""

    def __init__(self, encoder: TextEncoder, template: Template | None, options: Options) -> None:
        self.encoder = encoder
        self.template = template
        self.options = options
        self._variants = lru_cache(64)(self._with_variables)

    def render(self, row: Row) -> Rendered:
        """Return a row's tree. Raises a `RowError`, and states guesses through `remarks.note`."""
        made = Rendered()
        if isinstance(row, Document):
            made.tree = Tree(self._whole_text(row, made) if self.options.whole_text else (self._document(row.text),))
        elif isinstance(row, Tokens):
            made.tree = Tree(self._fit([self._tokens(row)], made))
        elif isinstance(row, Chat):
            made.tree = self._labelled_chat(row, made)
        elif self.options.chosen_only:
            made.tree = self._labelled_chat(row.chosen, made)
        else:
            made.tree = self._pair(row, made)
        if made.tree.longest < self.options.min_length and not made.truncated:
            raise Dropped(f"shorter than min_length {self.options.min_length}", "lower `min_length`")
        _note_typed(made)
        return made

    def prompt(self, question: Chat) -> PromptTokens:
        """Return the tokens that `render` would put before an answer. Far past `max_length`, only the first ones."""
        if question.variables:
            return self._variant(question.variables).prompt(replace(question, variables=None))
        check_size(question)
        chat = replace(question, messages=[*question.messages, _STAND_IN_ANSWER], start=len(question.messages))
        self._note_names(chat)
        made = Rendered()
        images = None
        if chat.images:
            images = ChatImages(self.encoder.tokenizer, chat)
        (turn,) = self._turn_texts(chat, made, images)
        ids, _ = self.encoder.encode_within(turn.prompt, "", self.options.max_length)
        _note_typed(made)
        return PromptTokens(ids, images.spans(ids) if images else ())

    @cached_property
    def _turns(self) -> Turns:
        assert self.template is not None
        return Turns(self.template)

    @cached_property
    def _guard(self) -> Guard:
        return Guard(self._turns.template)

    @cached_property
    def _prerendered(self) -> Prerendered:
        return Prerendered(self._turns.template)

    def _variant(self, variables: str) -> "Renderer":
        """Return the renderer for a row's own variables, and name those that have no effect."""
        unused("chat_template_kwargs key", self._turns.template.unheeded(json.loads(variables)))
        return self._variants(variables)

    def _with_variables(self, variables: str) -> "Renderer":
        return Renderer(self.encoder, self._turns.template.with_variables(json.loads(variables)), self.options)

    def _whole_text(self, row: Document, made: Rendered) -> tuple[TokenPath, ...]:
        chat = self._prerendered.chat(row.text) if self.template else None
        if chat is None:
            ended = row.text.rstrip().endswith(self.encoder.tokenizer.eos_token or ())
            return self._fit([self._document(row.text.rstrip() if ended else row.text)], made)
        note("the text is a rendered chat. It is one example, and its prompts are trained too")
        ids = self.encoder.encode(chat)
        made.stops |= self.encoder.marker_id_set.intersection(ids[-1:])
        return self._fit([TokenPath.of(ids)], made)

    def _document(self, text: str) -> TokenPath:
        need_eos(self.encoder.tokenizer)
        if not text.strip():
            raise Dropped("with no text")
        if not self.encoder.special.isdisjoint(self.encoder.markers.findall(text)):
            note("the text spells out a special token, which is trained as that token")
        return TokenPath.of(self.encoder.document(text))

    def _tokens(self, row: Tokens) -> TokenPath:
        for token in (min(row.ids, default=0), max(row.ids, default=0)):
            if not 0 <= token < self.options.vocabulary:
                raise BadRow(
                    f"token id {token} is outside the vocabulary of {self.options.vocabulary:,}. "
                    "The data may have been made with another tokenizer"
                )
        path = TokenPath.of(row.ids, row.trained)
        if not path.trained.any():
            raise Dropped("with no token to train")
        return replace(path, columns={name: np.array(values) for name, values in row.columns.items()})

    def _labelled_chat(self, chat: Chat, made: Rendered) -> Tree:
        if not self.options.chosen_only:
            return Tree(self._chat(chat, CHOSEN, made), chat.desirable, label=chat.label)
        if chat.desirable is False:
            raise Dropped("labelled undesirable, which SFT does not train on")
        return Tree(self._chat(chat, CHOSEN, made))

    def _pair(self, row: Pair, made: Rendered) -> Tree:
        chosen = self._chat(row.chosen, CHOSEN, made)
        rejected = self._chat(row.rejected, REJECTED, made)
        if self.options.classifier:
            chosen = (replace(chosen[0], columns={"margin": np.full(len(chosen[0]), row.margin)}),)
            rejected = (replace(rejected[0], columns={"margin": np.zeros(len(rejected[0]))}),)
        if [path.keys.tobytes() for path in chosen] == [path.keys.tobytes() for path in rejected]:
            cut = " within max_length" if made.truncated else ""
            raise Dropped(f"whose chosen and rejected answers are the same tokens{cut}")
        return Tree(chosen + rejected)

    def _chat(self, chat: Chat, branch: int, made: Rendered) -> tuple[TokenPath, ...]:
        if chat.images and self.options.classifier:
            raise BadRow("it has images, and a reward model is trained on text alone")
        if chat.variables:
            return self._variant(chat.variables)._chat(replace(chat, variables=None), branch, made)  # noqa: SLF001
        check_size(chat)
        made.system_texts.add(system_text(chat))
        if self.options.classifier:
            return (self._scored_chat(chat, branch, made),)
        if chat.column_reasoning:
            chat = self._without_lost_reasoning(chat)
        self._note_names(chat)
        train_on = self.options.train_on
        everything = train_on == "all" or (train_on == "completions" and chat.whole)
        if _is_long(chat):
            path = self._growing(chat, made)
            if path is not None:
                return self._fit([replace(path, branch=branch)], made, everything)
        return self._fit(self._paths(chat, branch, made), made, everything)

    def _paths(self, chat: Chat, branch: int, made: Rendered) -> list[TokenPath]:
        """Render each answer after the prompt that inference would show for it."""
        paths: list[TokenPath] = []
        limit = self.options.max_length
        images = None
        if chat.images:
            images = ChatImages(self.encoder.tokenizer, chat)
        for count, turn in enumerate(self._turn_texts(chat, made, images)):
            if count == long_chats.MOST_REWRITTEN:
                raise _too_many_answers()
            ids, start = self.encoder.encode_within(turn.prompt, turn.answer, limit)
            trained = np.zeros(len(ids), dtype=bool)
            trained[max(start, 1) :] = True
            spans = images.spans(ids) if images else ()
            _add_path(paths, TokenPath(np.array(ids, dtype=np.int64), trained, branch, images=spans))
            if len(paths) > 1 and sum(map(len, paths)) > long_chats.MOST_REWRITTEN_TOKENS:
                most = long_chats.MOST_REWRITTEN_TOKENS
                raise Dropped(f"whose answers have over {most:,} tokens with their prompts", _SHORTER_CHATS)
            if len(ids) <= limit and not trained.any():
                raise Dropped("with no token to train")
            if len(ids) <= limit and turn.ends and ids[-1] in self.encoder.marker_id_set:
                made.stops.add(ids[-1])
            if _is_past(limit, start, turn.follows_user):
                break
        return paths

    def _growing(self, chat: Chat, made: Rendered) -> TokenPath | None:
        """Return a long chat as one path, or None if its answers must be rendered one by one."""
        limit = self.options.max_length
        answers = self._answers(chat)
        path = long_chats.growing_path(self._turns, self._guard.as_text(chat, made.typed), answers, limit)
        if path is not None:
            ends = np.flatnonzero(path.trained & ~np.append(path.trained[1:], False))
            made.stops |= self.encoder.marker_id_set.intersection(path.tokens[ends[ends < limit]].tolist())
        elif len(answers) > long_chats.MOST_REWRITTEN:  # if they all fit, say so now and not after a thousand
            prompt, _ = self._turns.texts(chat.messages[: answers[long_chats.MOST_REWRITTEN] + 1], chat.tools)
            ids, _ = self.encoder.encode_within(prompt, "", limit)
            if len(ids) < limit:
                raise _too_many_answers()
        return path

    def _without_lost_reasoning(self, chat: Chat) -> Chat:
        """A column that merely has the name `reasoning` is no ground to drop its row."""
        try:
            self._turns.texts(chat.messages, chat.tools)
        except Dropped:
            note(
                "the `reasoning` column is not used, as the chat template leaves reasoning out",
                "To train it, set `chat_template_kwargs=enable_thinking=true` or `chat_template=chatml`.",
            )
            last = {key: value for key, value in chat.messages[-1].items() if key != "reasoning_content"}
            return replace(chat, messages=[*chat.messages[:-1], last])
        return chat

    def _note_names(self, chat: Chat) -> None:
        has_names = any("name" in message and message["role"] != "tool" for message in chat.messages)
        if has_names and not self._turns.template.shows_names:
            note("a message's `name` is not used, as the chat template does not print it")

    def _scored_chat(self, chat: Chat, branch: int, made: Rendered) -> TokenPath:
        """As `apply_chat_template` gives it. A cut chat would be scored on the wrong token, so it is dropped."""
        template = self._turns.template
        limit = self.options.max_length
        self._answers(chat)  # drops a chat that has none
        chat = self._guard.as_text(chat, made.typed)
        self._turns.texts(chat.messages, chat.tools)  # refuses what the template would lose
        ids, _ = self.encoder.encode_within(template.render(template.adapt(chat.messages), chat.tools), "", limit)
        if len(ids) > limit and self.options.too_long == "error":
            raise _too_long(len(ids), limit)
        if len(ids) > limit:
            raise Dropped(f"longer than max_length {limit}, which a reward model cannot cut", "raise `max_length`")
        last = np.flatnonzero(np.array(ids) != self.encoder.tokenizer.pad_token_id)[-1]
        return TokenPath.of(ids, np.arange(len(ids)) == last, branch)

    def _turn_texts(self, chat: Chat, made: Rendered, images: ChatImages | None) -> Iterator[_Turn]:
        answers = self._answers(chat)
        prerendered = None
        if chat.bare_prompt:
            prerendered = self._prerendered.prompt(chat.messages[-2]["content"])
        if prerendered:
            yield self._prerendered_turn(prerendered, chat, made)
            return
        chat = self._guard.as_text(chat, made.typed)
        texts = None
        if _is_long(chat) and len(answers) > 1:
            texts = self._rewritten_texts(chat, answers)
        if texts:
            for at, (prompt, answer) in zip(answers, texts, strict=False):
                yield _Turn(prompt, answer, chat.messages[at - 1]["role"] == "user")
            return
        for at in answers:
            ends = chat.finished or at < len(chat.messages) - 1
            prompt, answer = self._turns.texts(chat.messages[: at + 1], chat.tools, ends)
            if images:
                prompt = images.expand(prompt, chat.messages[:at])
            yield _Turn(prompt, answer, chat.messages[at - 1]["role"] == "user", ends)

    def _rewritten_texts(self, chat: Chat, answers: list[int]) -> list[long_chats.Texts] | None:
        """Return the texts of a long chat that forks, through the answer at which `_paths` is sure to stop."""
        limit = self.options.max_length
        tokens = 0

        def stops(at: int, prompt: str) -> bool:
            nonlocal tokens
            _, start = self.encoder.encode_within(prompt, "", limit)
            tokens += start
            if tokens > 2 * long_chats.MOST_REWRITTEN_TOKENS:
                raise Dropped("too large to hold as text")  # `_paths` then takes it an answer at a time
            return _is_past(limit, start, chat.messages[at - 1]["role"] == "user")

        return long_chats.rewritten_texts(self._turns, chat, answers[: long_chats.MOST_REWRITTEN + 1], stops)

    def _prerendered_turn(self, prompt: str, chat: Chat, made: Rendered) -> _Turn:
        last = chat.messages[-1]
        if len(chat.messages) > 2 or "reasoning_content" in last:
            note("the prompt is rendered already, so system_prompt and `reasoning` are not used")
        note("the prompt is rendered with the chat template already, and is not wrapped again")
        words = self._guard.answer(self._prerendered.words(last["content"]), made.typed)
        closing = self._turns.template.closing if chat.finished else ""
        return _Turn(prompt, words + closing, True, chat.finished)

    def _answers(self, chat: Chat) -> list[int]:
        """Return the places of the messages to train."""
        messages = chat.messages
        answers = [at for at in range(chat.start, len(messages)) if messages[at]["role"] == "assistant"]
        if not answers:
            raise Dropped("with no answer")
        answers = [at for at in answers if "weight" not in messages[at]]
        if not answers:
            raise Dropped("whose answers all have weight 0")
        if self.options.train_on == "last":
            answers = answers[-1:]
        spoken = [at for at in answers if _says_something(messages[at])]
        if not spoken:
            raise Dropped("with an empty answer")
        if spoken == [0]:
            raise Dropped("with no prompt")
        if len(spoken) < len(answers):
            note("one answer of several is empty, and is not trained")
        if spoken[0] == 0:
            note("the assistant speaks first; that message answers nothing, and is not trained")
            del spoken[0]
        if messages[-1]["role"] != "assistant":
            note("messages follow the last answer, and are left out")
        if any(messages[at - 1] == _SILENT_USER for at in spoken):
            note("an answer follows an empty prompt")
        return spoken

    def _fit(self, paths: list[TokenPath], made: Rendered, everything: bool = False) -> tuple[TokenPath, ...]:
        """Apply `max_length`. With `everything`, the prompts are trained too."""
        limit = self.options.max_length
        longest = max(map(len, paths))
        if everything:
            paths = _train_everything(paths)
        if longest <= limit:
            return tuple(paths)
        if self.options.too_long == "error":
            raise _too_long(longest, limit)
        if self.options.too_long == "drop":
            raise Dropped(f"longer than max_length {limit}", "raise `max_length`, or set `too_long=truncate`")
        made.truncated = True
        cut = tuple(path.cut(limit) for path in paths if path.trained[:limit].any())
        if cut:
            return cut
        remedy = "raise `max_length`"
        if any(path.images for path in paths):
            remedy += ", or shrink its images with `processor_kwargs`"
        raise Dropped(f"whose prompt leaves no room for the answer in max_length {limit}", remedy)


def _is_long(chat: Chat) -> bool:
    """Return whether `long_chats` is worth trying, and can take the chat."""
    return len(chat.messages) > 2 * long_chats.LONG and not chat.images and chat.finished


def _is_past(limit: int, prompt_length: int, follows_user: bool) -> bool:
    """Return whether all later prompts are over `limit`. A template shortens history only when the user speaks."""
    return prompt_length >= (limit if follows_user else 8 * limit)


def _too_long(length: int, limit: int) -> TooLong:
    text = f"it has at least {length:,} tokens, and max_length is {limit:,}"
    return TooLong(text, "Raise `max_length`, or set `too_long` to truncate or drop.")


def _too_many_answers() -> Dropped:
    most = long_chats.MOST_REWRITTEN
    return Dropped(
        f"with more than {most:,} answers, the limit where a template rewrites earlier turns", _SHORTER_CHATS
    )


def _note_typed(made: Rendered) -> None:
    if made.typed:
        note(f"a special token ({min(made.typed)}) is typed inside a message; it stays text")


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip()) or "tool_calls" in message or "reasoning_content" in message


def _add_path(paths: list[TokenPath], new: TokenPath) -> None:
    """A turn joins the latest path that it goes on from. If the template has rewritten them all, it forks."""
    for at in reversed(range(len(paths))):
        old = paths[at]
        if len(old) > len(new) or old.tokens[-1] != new.tokens[len(old) - 1]:
            continue
        if np.array_equal(old.tokens, new.tokens[: len(old)]):
            new.trained[: len(old)] |= old.trained
            del paths[at]
            break
    paths.append(new)


def _train_everything(paths: list[TokenPath]) -> list[TokenPath]:
    """Mark every token of the tree once: in the first path that has it."""
    marked = []
    for at, path in enumerate(paths):
        seen = max((shared_length(path.tokens, earlier.tokens) for earlier in paths[:at]), default=0)
        trained = (np.arange(len(path)) >= seen) & (path.keys >= 0)  # but none of an image's
        marked.append(replace(TokenPath.of(path.tokens, trained, path.branch), images=path.images))
    return marked
