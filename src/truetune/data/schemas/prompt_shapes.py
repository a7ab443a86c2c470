"""The prompt in a row of any shape, with or without an answer, and with any other columns."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from truetune.data.schemas.columns import ShapeFinder, refuse_media
from truetune.data.schemas.images import RowImages
from truetune.data.schemas.messages import read_messages, said
from truetune.data.schemas.remarks import note
from truetune.data.schemas.rows import BadRow, Chat, ClassIndex, Document, Pair, Tokens, WrittenFloat
from truetune.data.schemas.shapes import LABEL_SHAPES, SHAPES, Shape, is_label, label_text
from truetune.data.wording import listed_columns

_STAND_IN_ANSWER = "Answer"
Question = Chat | Document | Tokens  # a chat's messages end before the answer
_PROMPTS = ("input_ids", "messages", "prompt", "instruction", "question", "query", "problem", "input", "text")
_REFERENCES = ("ground_truth", "reference", "reference_answer", "correct_answer", "answer", "solution", "target")
_LAST_REFERENCES = ("answers", "gold", "gold_answer", "golden_answers", "final_answer", "expected_answer", "label")
_KEYS_OF_ALTERNATIVES = ({"target"}, {"text", "answer_start"})  # verl's, and SQuAD's


class Reference(NamedTuple):
    """A row's own answer."""

    text: str
    accepted: tuple[str, ...]  # each answer that counts as right


class PromptFinder(ShapeFinder):
    """Finds the prompt, and any reference answer, in a source's rows."""

    def question(
        self, value: object, folder: Path = Path(), optional: bool = False
    ) -> tuple[Question, Reference | None]:
        """Return what is asked, and the row's own answer if it has one.

        It is `optional` where an environment can ask.
        """
        images = RowImages(folder)
        columns = images.take(self._columns_of(value), self._image_columns, self.knows)
        question, reference = self._question(columns, optional)
        return images.put_back(question), reference

    def _question(self, value: dict[str, Any], optional: bool) -> tuple[Question, Reference | None]:
        refuse_media(value)
        row = {part: value[name] for part, name in self._parts(tuple(value)).items() if value[name] is not None}
        if "rejected" in row and "input_ids" not in row:
            pair, _ = self._read(value)
            if isinstance(pair, Pair):
                chat, chosen = _before_answer(pair.chosen)
                return chat, _reference(chosen)
        part = self._prompt_part(row)
        if part is None and optional:
            part = "messages"
            row[part] = [said("user", "")]
        if part is None:
            text = f"it has no prompt among its columns: {listed_columns(list(value))}"
            raise BadRow(text, "Name one with `columns=prompt=NAME`.")
        shapes = [shape for shape in SHAPES if shape.needs[0] == part and len(shape.needs) < 3]
        if self._reads_labels and part == "text":
            shapes = [shape for shape in LABEL_SHAPES if shape.needs[0] == part]
        question, answer = _read(max(shapes, key=lambda shape: len(shape.needs)), row, optional)
        if optional and is_blank(question):
            note("there is no prompt, so the environment's reset must return one")
        if isinstance(question, Chat):
            question = self._chat_with_system(question)
        if self._reads_labels and is_label(row.get("label")):
            return question, _reference(label_text(row["label"]))
        answer_parts = [shape.needs[1] for shape in shapes if len(shape.needs) == 2]
        return question, self._find_reference(row, answer, answer_parts)

    def _prompt_part(self, row: dict[str, Any]) -> str | None:
        # As in TRL, a chat in `prompt` comes first. A string there often restates `messages`.
        first = ["prompt"] if isinstance(row.get("prompt"), list) else []
        part = next(
            (each for each in (*self._named_parts, *first, *_PROMPTS) if each in _PROMPTS and each in row), None
        )
        if part not in self._named_parts:
            for other in _PROMPTS[:3]:
                if other != part and other in row:
                    note(f"the prompt is taken from `{part}`, and not from `{other}`", "To choose, set `columns`.")
        return part

    def _find_reference(self, row: dict[str, Any], answer: str | None, answer_parts: list[str]) -> Reference | None:
        """`answer` is the last of the row's own chat, and `answer_parts` are the columns that SFT would train on."""
        verl = row.get("reward_model")
        if isinstance(verl, dict):
            truth = verl.get("ground_truth")
        else:
            truth = row.get("ground_truth")
        candidates = [row.get(name) for name in self._named_parts if name in answer_parts or name in _REFERENCES]
        candidates.append(truth)
        candidates += map(row.get, _REFERENCES)
        if row.get("label") is not False:  # KTO's mark of an answer to avoid
            candidates += [answer, *map(row.get, answer_parts)]
        if not isinstance(row.get("label"), bool):
            candidates += map(row.get, _LAST_REFERENCES)
        found = next((each for each in candidates if each is not None), None)
        return _reference(found, lists_numbers=found is truth)


def is_blank(question: Question) -> bool:
    """Return whether the question is a chat with no text in any message."""
    return isinstance(question, Chat) and not any(message["content"].strip() for message in question.messages)


def _read(shape: Shape, row: dict[str, Any], optional: bool) -> tuple[Question, str | None]:
    """As training reads the row, with a stand-in for its answer."""
    part = shape.needs[0]
    used = {name: row[name] for name in shape.uses - {"label", "finished"} if name in row}
    for extra in {"input", "context"} - {part}:  # what is not text is for a reward function
        if not isinstance(used.get(extra, ""), str | int | float):
            del used[extra]
        elif str(used.get(extra, "")).strip() and part != "instruction":
            note(f"`{extra}` joins the prompt", f"To keep it from the model, set `columns={extra}=`.")
    read = shape.read(shape, used | dict.fromkeys(shape.needs[1:], _STAND_IN_ANSWER))
    if isinstance(read, Tokens):
        return _before_last_trained(read), None
    if not isinstance(read, Chat):
        assert isinstance(read, Document)
        return read, None
    chat = replace(read, messages=read.messages[:-1])
    if not chat.messages or (is_blank(chat) and not optional):
        raise BadRow(f"its `{part}` is empty")
    if chat.messages[-1]["role"] != "assistant":
        return chat, None
    if part != "messages":
        raise BadRow(
            f"its `{part}` ends with the assistant's message, and an answer that has begun cannot be continued"
        )
    return _before_answer(chat)


def _before_last_trained(row: Tokens) -> Tokens:
    """Return the tokens before the last stretch that is trained. With no mask, or all of it trained, all of them."""
    marks = row.trained or []
    end = len(marks)
    while end and not marks[end - 1]:
        end -= 1
    while end and marks[end - 1]:
        end -= 1
    return Tokens(row.ids[:end] if end else row.ids, None)


def _before_answer(chat: Chat) -> tuple[Chat, str]:
    last = max((at for at, message in enumerate(chat.messages) if message["role"] == "assistant"), default=0)
    if not last:
        raise BadRow("nothing precedes its answer")
    return replace(chat, messages=chat.messages[:last]), chat.messages[last]["content"]


def _reference(value: object, lists_numbers: bool = False) -> Reference | None:
    """Return None for a blank cell. A list of numbers is one answer, except with `lists_numbers`."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    text = _as_text(value)
    if isinstance(value, float) and value.is_integer():  # one blank cell makes pandas save whole numbers so
        return Reference(text, (text, str(int(value))))
    entries = value
    if isinstance(value, dict) and set(value) in _KEYS_OF_ALTERNATIVES:
        entries = value.get("target", value.get("text"))
        entries = entries if isinstance(entries, list) else [entries]
    elif isinstance(value, dict) and "value" in value and isinstance(value.get("aliases"), list):  # TriviaQA's
        entries = [value["value"], *value["aliases"]]
    kinds = (str, int, float, type(None)) if lists_numbers else (str, ClassIndex, type(None))
    if not isinstance(entries, list) or not all(isinstance(entry, kinds) for entry in entries):
        if not text.strip():
            return None
        return Reference(text, (text,))
    accepted = tuple(_as_text(entry) for entry in entries if entry is not None and str(entry).strip())
    if len(accepted) > 1:
        note("the reference is a list, so a built-in reward takes any one of its entries as right")
    if not accepted:
        return None
    may_be_one_answer = len(accepted) > 1 and entries is value and not lists_numbers
    return Reference(text, (*accepted, text) if may_be_one_answer else accepted)


def _as_text(value: object) -> str:
    if isinstance(value, list) and value and isinstance(value[-1], dict) and "role" in value[-1]:
        return str(read_messages(value, "answer")[-1]["content"])
    if isinstance(value, WrittenFloat | ClassIndex):
        return value.text
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
