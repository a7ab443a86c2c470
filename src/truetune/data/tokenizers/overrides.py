"""Where the tokenizer that transformers loads is not all that a model's files say."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from truetune.errors import InputError, first_line
from truetune.notices import notice

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PROBE = "He's I'LL camelCase the river 1234567 a1.5 (x)\n/y!\r\n\n  z \t\n w  Привет 漢字 नमस्ते café e\u0301 🙂 $%  end"
USE_THE_FILE = (
    "To train with the file's rules, copy tokenizer.json into a folder of its own, and set `tokenizer` to that."
)
_ATTRIBUTE = "truetune_overridden_rules"
_MODEL_RULES = ("byte_fallback", "ignore_merges", "fuse_unk", "continuing_subword_prefix", "end_of_word_suffix")


@dataclass(frozen=True)
class OverriddenRules:
    """A tokenizer.json whose rules the tokenizer's class has replaced. The run's own text is compared with it."""

    tokenizer: Tokenizer
    digest: str

    def __deepcopy__(self, memo: object) -> "OverriddenRules":
        return self


def overridden_rules(tokenizer: "PreTrainedTokenizerBase") -> OverriddenRules | None:
    """Return the rules of tokenizer.json that the tokenizer's class overrides, if it does."""
    return vars(tokenizer).get(_ATTRIBUTE)


def complete_tokenizer(
    tokenizer: "PreTrainedTokenizerBase", source: str, revision: str | None = None
) -> "PreTrainedTokenizerBase":
    """Take a template that only a processor would read, and see whether the class has kept tokenizer.json's rules."""
    for name in ("chat_template.json", "processor_config.json"):
        if tokenizer.chat_template:
            break
        file = find_file(source, name, revision)
        if file:
            tokenizer.chat_template = _template_in(file)
    rebuilds = hasattr(tokenizer, "backend_tokenizer") and type(tokenizer).__name__ != "TokenizersBackend"
    if rebuilds:
        file = find_file(source, "tokenizer.json", revision)
        if file:
            _compare_rules(tokenizer, file, source)
    return tokenizer


def _template_in(file: Path) -> str | None:
    try:
        values = json.loads(file.read_bytes())
        if file.name == "processor_config.json":
            return values.get("chat_template")
        return values["chat_template"]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} holds no chat template ({first_line(error)}). Mend or remove it.") from None


def _compare_rules(tokenizer: "PreTrainedTokenizerBase", file: Path, source: str) -> None:
    stored = Tokenizer.from_file(str(file))
    stored.no_padding()
    stored.no_truncation()
    differs = stored.encode(PROBE, add_special_tokens=False).ids != tokenizer.encode(PROBE, add_special_tokens=False)
    if differs:
        notice(
            "tokenizer_overridden",
            f"transformers loads the tokenizer of {source} as {type(tokenizer).__name__}, whose own rules override "
            "tokenizer.json and give some text other ids.",
            remedy=USE_THE_FILE,
        )
    if differs or _rules(stored) != _rules(tokenizer.backend_tokenizer):
        setattr(tokenizer, _ATTRIBUTE, OverriddenRules(stored, hashlib.sha256(file.read_bytes()).hexdigest()))


def _rules(tokenizer: Tokenizer) -> list[Any]:
    """Return all that decides a text's ids, but for the vocabulary, which every class takes from the file."""
    steps = [tokenizer.normalizer, tokenizer.pre_tokenizer]
    described = [step and json.loads(step.__getstate__(), object_hook=_without_offsets) for step in steps]
    model = tokenizer.model
    return [described, type(model), [getattr(model, name, None) or None for name in _MODEL_RULES]]


def _without_offsets(step: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in step.items() if key != "trim_offsets"}


def find_file(source: str, name: str, revision: str | None) -> Path | None:
    """Return a file of a model's folder or Hub repository, if it has it."""
    from transformers.utils import cached_file

    try:
        found = cached_file(source, name, revision=revision)
    except OSError:
        return None
    return Path(found) if found else None
