"""A row to the token paths of its tree."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

from truetune.core.tree import CHOSEN, REJECTED, TokenPath, Tree, shared_length
from truetune.data.images.placing import ChatImages
from truetune.data.rendering import long_chats
from truetune.data.rendering.chat_templates import need_eos
from truetune.data.rendering.prerendered import Prerendered
from truetune.data.rendering.special_tokens import Guard
from truetune.data.rendering.template import Template
from truetune.data.rendering.turns import Turns
from truetune.data.schemas.rows import BadRow, Chat, Document, Dropped, Message, Pair, Row, Tokens
from truetune.data.tokenizers.encoder import Encoder

_SILENT_USER = {"role": "user", "content": ""}
_SPARE_TOKENS = 256
_CHARACTERS_A_TOKEN = 16
_TOO_MANY_ANSWERS = (
    f"with more than {long_chats.MOST_REWRITTEN:,} answers, the limit where a template rewrites earlier turns: "
    "split the chat, or set --train_on last"
)


@dataclass(frozen=True)
class Options:
    """The settings that decide a row's tokens."""

    max_length: int
    too_long: str
    train_on: str
    chosen_only: bool  # SFT on preference data
    vocabulary: int
    scored: bool = False  # a classifier reads each whole chat, and scores its last token
    whole_text: bool = False  # a text is an example, and not a document that is cut into windows
    min_length: int = 0


class TooLong(Exception):
    """A row is over `max_length`, and `too_long` is `error`."""


@dataclass
class Rendered:
    tree: Tree = Tree(())
    truncated: bool = False
    stops: set[int] = field(default_factory=set)
    typed: set[str] = field(default_factory=set)  # special tokens that its messages spell out
    notes: set[str] = field(default_factory=set)  # each reads on from "In 3 rows,"


class Renderer:
    def __init__(self, encoder: Encoder, template: Template | None, options: Options) -> None:
        self.encoder, self.options, self.template = encoder, options, template
        self._variant = lru_cache(64)(self._with_variables)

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

    def _with_variables(self, variables: str) -> "Renderer":
        return Renderer(self.encoder, self._turns.template.with_variables(json.loads(variables)), self.options)

    def render(self, row: Row) -> Rendered:
        made = Rendered()
        if isinstance(row, Document):
            made.tree = Tree(self._whole_text(row, made) if self.options.whole_text else (self._document(row, made),))
        elif isinstance(row, Tokens):
            made.tree = Tree(self.fit([self._tokens(row)], made))
        elif isinstance(row, Pair) and not self.options.chosen_only:
            made.tree = self._pair(row, made)
        else:
            chat = row.chosen if isinstance(row, Pair) else row
            if self.options.chosen_only and chat.desirable is False:
                raise Dropped("labelled undesirable, which SFT does not train on")
            made.tree = Tree(self._chat(chat, CHOSEN, made), None if self.options.chosen_only else chat.desirable)
        if (least := self.options.min_length) and not made.truncated and made.tree.longest < least:
            raise Dropped(f"shorter than min_length {least}: lower it")
        if made.typed:
            made.notes.add(f"a special token ({min(made.typed)}) is typed inside a message; it stays text")
        return made

    def _whole_text(self, row: Document, made: Rendered) -> tuple[TokenPath, ...]:
        if self.template is None or (chat := self._prerendered.chat(row.text)) is None:
            ended = row.text.rstrip().endswith(self.encoder.tokenizer.eos_token or ())
            return self.fit([self._document(Document(row.text.rstrip()) if ended else row, made)], made)
        made.notes.add("the text is a rendered chat. It is one example, and its prompts are trained too")
        ids = self.encoder.encode(chat)
        made.stops |= self._marker_ids.intersection(ids[-1:])
        return self.fit([TokenPath.of(ids)], made)

    def _document(self, row: Document, made: Rendered) -> TokenPath:
        need_eos(self.encoder.tokenizer)
        if not row.text.strip():
            raise Dropped("with no text")
        if not self.encoder.special.isdisjoint(self.encoder.markers.findall(row.text)):
            made.notes.add("the text spells out a special token, which is trained as that token")
        return TokenPath.of(self.encoder.document(row.text))

    def _tokens(self, row: Tokens) -> TokenPath:
        if row.ids and not (min(row.ids) >= 0 and max(row.ids) < self.options.vocabulary):
            wrong = min(row.ids) if min(row.ids) < 0 else max(row.ids)
            raise BadRow(
                f"token id {wrong} is outside the vocabulary of {self.options.vocabulary:,}. "
                "Was the data made with another tokenizer?"
            )
        path = TokenPath.of(row.ids, row.trained)
        if not path.trained.any():
            raise Dropped("with no token to train")
        return replace(path, columns={name: np.array(values) for name, values in row.columns.items()})

    def _pair(self, row: Pair, made: Rendered) -> Tree:
        chosen, rejected = self._chat(row.chosen, CHOSEN, made), self._chat(row.rejected, REJECTED, made)
        if self.options.scored:
            chosen = (replace(chosen[0], columns={"margin": np.full(len(chosen[0]), row.margin)}),)
            rejected = (replace(rejected[0], columns={"margin": np.zeros(len(rejected[0]))}),)
        if [path.keys.tobytes() for path in chosen] == [path.keys.tobytes() for path in rejected]:
            cut = " within max_length" if made.truncated else ""
            raise Dropped(f"whose chosen and rejected answers are the same tokens{cut}")
        return Tree(chosen + rejected)

    def _chat(self, chat: Chat, branch: int, made: Rendered) -> tuple[TokenPath, ...]:
        if chat.images and self.options.scored:
            raise BadRow("it has images, and a reward model is trained on text alone")
        if chat.variables:
            return self._variant(chat.variables)._chat(replace(chat, variables=None), branch, made)
        if self.options.scored:
            return (self._whole(chat, branch, made),)
        if chat.column_reasoning:
            chat = self._without_lost_reasoning(chat, made)
        if any("name" in m and m["role"] != "tool" for m in chat.messages) and not self._turns.template.shows_names:
            made.notes.add("a message's `name` is not used, as the chat template does not print it")
        paths: list[TokenPath] = []
        limit = self.options.max_length
        images = ChatImages(self.encoder.tokenizer, chat) if chat.images else None
        if len(chat.messages) > 2 * long_chats.LONG and not images and (path := self._growing(chat, made)):
            return self.fit([replace(path, branch=branch)], made, everything=self.options.train_on == "all")
        for count, (prompt, answer, after_user) in enumerate(self._turn_texts(chat, made, images)):
            if count == long_chats.MOST_REWRITTEN:
                raise Dropped(_TOO_MANY_ANSWERS)
            ids, start = self._encode(prompt, answer)
            trained = np.zeros(len(ids), dtype=bool)
            trained[max(start, 1) :] = True
            spans = images.spans(ids) if images else ()
            _add_path(paths, TokenPath(np.array(ids, dtype=np.int64), trained, branch, images=spans))
            if len(ids) <= limit and not trained.any():
                raise Dropped("with no token to train")
            if len(ids) <= limit and ids[-1] in self._marker_ids:
                made.stops.add(ids[-1])
            if start >= (limit if after_user else 8 * limit):
                break  # later prompts are longer still: a template shortens history only when the user speaks
        train_on = self.options.train_on
        return self.fit(paths, made, everything=train_on == "all" or (train_on == "completions" and chat.whole))

    def _growing(self, chat: Chat, made: Rendered) -> TokenPath | None:
        limit, answers = self.options.max_length, self._answers(chat, made)
        path = long_chats.growing_path(self._turns, self._guard.as_text(chat, made.typed), answers, limit)
        if path is not None:
            ends = np.flatnonzero(path.trained & ~np.append(path.trained[1:], False))
            made.stops |= self._marker_ids.intersection(path.tokens[ends[ends < limit]].tolist())
        elif len(answers) > long_chats.MOST_REWRITTEN:  # if they all fit, say so now and not after a thousand
            prompt, _ = self._turns.texts(chat.messages[: answers[long_chats.MOST_REWRITTEN] + 1], chat.tools)
            if len(self._encode(prompt, "")[0]) < limit:
                raise Dropped(_TOO_MANY_ANSWERS)
        return path

    def _without_lost_reasoning(self, chat: Chat, made: Rendered) -> Chat:
        """A column that merely has the name `reasoning` is no ground to drop its row."""
        try:
            self._turns.texts(chat.messages, chat.tools)
        except Dropped:
            made.notes.add(
                "the `reasoning` column is not used, as the chat template leaves reasoning out. "
                "To train it, set --chat_template_kwargs enable_thinking=true or --chat_template chatml"
            )
            last = {key: value for key, value in chat.messages[-1].items() if key != "reasoning_content"}
            return replace(chat, messages=[*chat.messages[:-1], last])
        return chat

    def _whole(self, chat: Chat, branch: int, made: Rendered) -> TokenPath:
        """As `apply_chat_template` gives it. A cut chat would be scored on the wrong token, so it is dropped."""
        self._answers(chat, made)
        chat, template, limit = self._guard.as_text(chat, made.typed), self._turns.template, self.options.max_length
        self._turns.texts(chat.messages, chat.tools)  # refuses what the template would lose
        ids, _ = self._encode(template.render(template.adapt(chat.messages), chat.tools), "")
        if len(ids) > limit and self.options.too_long == "error":
            raise TooLong(f"it has at least {len(ids):,} tokens, and max_length is {limit:,}")
        if len(ids) > limit:
            raise Dropped(f"longer than max_length {limit}, which a reward model cannot cut: raise --max_length")
        last = np.flatnonzero(np.array(ids) != self.encoder.tokenizer.pad_token_id)[-1]
        return TokenPath.of(ids, np.arange(len(ids)) == last, branch)

    def _encode(self, prompt: str, answer: str) -> tuple[list[int], int]:
        """The ids, and where the answer starts. Text far past `max_length` is not worth tokenizing."""
        enough = self.options.max_length + _SPARE_TOKENS
        reach = enough * _CHARACTERS_A_TOKEN
        while True:
            head, tail = prompt[:reach], answer[: max(reach - len(prompt), 0)]
            prompt_ids = self.encoder.encode(head)
            ids = self.encoder.extend(head, prompt_ids, tail) if tail else prompt_ids
            if reach >= len(prompt) + len(answer) or len(ids) > enough:
                return ids, len(prompt_ids)
            reach *= 4

    def _turn_texts(self, chat: Chat, made: Rendered, images: ChatImages | None) -> Iterator[tuple[str, str, bool]]:
        """Of each answer to train: the prompt's text, its own, and whether it follows the user's message."""
        answers = self._answers(chat, made)
        if chat.bare_prompt and (prompt := self._prerendered.prompt(chat.messages[-2]["content"])):
            if len(chat.messages) > 2 or "reasoning_content" in chat.messages[-1]:
                made.notes.add("the prompt is rendered already, so system_prompt and `reasoning` are not used")
            made.notes.add("the prompt is rendered with the chat template already, and is not wrapped again")
            words = self._guard.answer(self._prerendered.words(chat.messages[-1]["content"]), made.typed)
            yield prompt, words + self._turns.template.closing, True
            return
        chat = self._guard.as_text(chat, made.typed)
        for at in answers:
            prompt, answer = self._turns.texts(chat.messages[: at + 1], chat.tools)
            prompt = images.expand(prompt, chat.messages[:at]) if images else prompt
            yield prompt, answer, chat.messages[at - 1]["role"] == "user"

    @cached_property
    def _marker_ids(self) -> set[int]:
        return set(self.encoder.marker_ids.values())

    def _answers(self, chat: Chat, made: Rendered) -> list[int]:
        """The places of the messages to train."""
        messages = chat.messages
        answers = [at for at in range(chat.start, len(messages)) if messages[at]["role"] == "assistant"]
        if not answers:
            raise Dropped("with no answer")
        if not (answers := [at for at in answers if "weight" not in messages[at]]):
            raise Dropped("whose answers all have weight 0")
        answers = answers[-1:] if self.options.train_on == "last" else answers
        if not (spoken := [at for at in answers if _says_something(messages[at])]):
            raise Dropped("with an empty answer")
        if spoken == [0]:
            raise Dropped("with no prompt")
        if len(spoken) < len(answers):
            made.notes.add("one answer of several is empty, and is not trained")
        if spoken[0] == 0:
            made.notes.add("the assistant speaks first; that message answers nothing, and is not trained")
        if messages[-1]["role"] != "assistant":
            made.notes.add("messages follow the last answer, and are left out")
        if any(messages[at - 1] == _SILENT_USER for at in spoken if at):
            made.notes.add("an answer follows an empty prompt")
        return [at for at in spoken if at]

    def fit(self, paths: list[TokenPath], made: Rendered, everything: bool = False) -> tuple[TokenPath, ...]:
        limit, longest = self.options.max_length, max(map(len, paths))
        if longest > limit:
            if self.options.too_long == "error":
                raise TooLong(f"it has at least {longest:,} tokens, and max_length is {limit:,}")
            if self.options.too_long == "drop":
                raise Dropped(f"longer than max_length {limit}: raise it, or set --too_long truncate")
            made.truncated = True
        if everything:
            paths = _train_everything(paths)
        advice = "raise --max_length" + ", or shrink its images with --processor_kwargs" * any(p.images for p in paths)
        if longest > limit:
            paths = [p.cut(limit) for p in paths if p.trained[:limit].any()]
        if not paths:
            raise Dropped(f"whose prompt leaves no room for the answer in max_length {limit}: {advice}")
        return tuple(paths)


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip()) or "tool_calls" in message or "reasoning_content" in message


def _add_path(paths: list[TokenPath], new: TokenPath) -> None:
    """A turn joins the latest path that it goes on from. If the template has rewritten them all, it forks."""
    for at in reversed(range(len(paths))):
        old = paths[at]
        if len(old) <= len(new) and np.array_equal(old.tokens, new.tokens[: len(old)]):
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
