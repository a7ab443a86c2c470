"""A tokenizer as GGUF metadata. It is recognised by what it does, not by its name, so a new one works too."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gguf import TokenType
from tokenizers import Regex, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from truetune.errors import InputError
from truetune.notices import notice

_SPACE = "\u2581"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# llama.cpp has a fixed set of ways to cut text into words. These are the patterns of each, applied in turn.
SPLITTERS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"],
    "qwen2": [rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"],
    "qwen35": [rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"],
    "tekken": [
        rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
    ],
}
_SPLITTER_PROBE = "He's I'LL camelCase 1234567 a1.5 (x)\n/y!\r\n\n  z \t\n w  Привет 漢字かな नमस्ते e\u0301 🙂🙂 $%  "

_NORMALIZER_PROBE = "A  \ufb01ne\tcaf\u00e9\nx"  # in NFC, which most text is in already


@dataclass
class Vocabulary:
    """`values` are named as `GGUFWriter`'s `add_...` methods are."""

    values: dict[str, Any]
    caveats: list[str] = field(default_factory=list)


def describe_vocabulary(
    tokenizer: PreTrainedTokenizerBase, rows: int, chat: bool, architecture: str, shown: Collection[str] = ()
) -> Vocabulary:
    """Translate a tokenizer.

    Args:
        tokenizer: The one to translate, with its chat template.
        rows: The embedding's size, which may exceed the tokenizer's.
        chat: Whether the model answers chats.
        architecture: llama.cpp's name for the model's family.
        shown: Special tokens that an engine must print, since it finds tool calls and reasoning by them.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.to_str())["model"] if backend else {}
    if model.get("type") != "BPE":
        raise InputError(
            f"truetune writes GGUF for BPE tokenizers; this one is {model.get('type', 'of another kind')}."
        )
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    if tokenizer.vocab_size > rows:  # added tokens may lie beyond it, as Gemma 3's image token does
        raise InputError(f"The tokenizer has {tokenizer.vocab_size:,} tokens, but the model has only {rows:,}.")
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(rows)]
    types = [TokenType.NORMAL if index in by_id else TokenType.UNUSED for index in range(rows)]
    for index, added in tokenizer.added_tokens_decoder.items():
        if index < rows:
            is_hidden = added.special and added.content not in shown
            types[index] = TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
    merges = [" ".join(pair) for pair in model["merges"]]
    if model.get("byte_fallback"):
        vocabulary = _sentence_pieces(tokenizer, model["merges"], tokens, types, chat)
        if architecture == "gemma4" and not vocabulary.values["add_space_prefix"]:
            vocabulary.values |= {"tokenizer_model": "gemma4", "tokenizer_pre": "gemma4", "token_merges": merges}
    else:
        splitter = splitter_name(tokenizer)
        vocabulary = Vocabulary({"tokenizer_model": "gpt2", "tokenizer_pre": splitter, "token_merges": merges})
    if _normalizes(tokenizer):
        vocabulary.caveats.append(
            "This tokenizer changes a text's case, spaces or characters before it cuts it, which llama.cpp does not. "
            "Such text gets other tokens there."
        )
    beyond = [token for index, token in by_id.items() if index >= rows]
    if beyond:
        vocabulary.caveats.append(f"The model has no weights for {len(beyond)} of its tokens, such as {beyond[0]}.")
    vocabulary.values |= {"token_list": tokens, "token_types": types}
    # Ollama prints BOS before Gemma 4's chats, and would add a second. llama.cpp adds one whatever the file says.
    is_printed = chat and vocabulary.values["tokenizer_model"] == "gemma4"
    vocabulary.values |= {"add_bos_token": adds_bos(tokenizer, chat) and not is_printed, "add_eos_token": False}
    ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "unk", "pad")}
    if ids["bos_token_id"] is None:  # or llama.cpp takes a fixed id for it
        ids["bos_token_id"] = tokenizer.eos_token_id
    vocabulary.values |= {key: index for key, index in ids.items() if index is not None and index < rows}
    if tokenizer.chat_template:
        vocabulary.values["chat_template"] = tokenizer.get_chat_template()
    return vocabulary


def describe_stop_tokens(tokenizer: PreTrainedTokenizerBase, stops: list[int]) -> dict[str, int]:
    """GGUF has three places for them. Templates print the first as `eos_token`."""
    ordered = sorted(stops, key=lambda index: index != tokenizer.eos_token_id)
    left = tokenizer.convert_ids_to_tokens(ordered[3:])
    if left:
        notice("gguf_differs", f"GGUF holds three stop tokens. Give llama.cpp the rest as stop words: {' '.join(left)}")
    return dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), ordered, strict=False))


def adds_bos(tokenizer: PreTrainedTokenizerBase, chat: bool) -> bool:
    """Return whether every input starts with BOS: plain text, and a chat too."""
    bos = [tokenizer.bos_token_id]
    return tokenizer("a")["input_ids"][:1] == bos and (not chat or _chat_prompt(tokenizer)[:1] == bos)


def _chat_prompt(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    with suppress(Exception):  # a template may raise anything
        return list(tokenizer.apply_chat_template([{"role": "user", "content": "a"}], return_dict=False))
    return []


def splitter_name(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return llama.cpp's name for the way that the tokenizer cuts text into words, found by trying each."""
    backend = tokenizer.backend_tokenizer
    pieces = []
    if backend.pre_tokenizer:
        pieces = backend.pre_tokenizer.pre_tokenize_str(_SPLITTER_PROBE)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for name, patterns in SPLITTERS.items():
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        if pre_tokenizers.Sequence([*steps, as_bytes]).pre_tokenize_str(_SPLITTER_PROBE) == pieces:
            # The same pattern as Llama 3's, but a word that is a token is still built by merges.
            if name == "llama-bpe" and not backend.model.ignore_merges:
                return "smaug-bpe"
            return name
    raise InputError("truetune does not know llama.cpp's name for the way that this tokenizer cuts text into words.")


def _sentence_pieces(
    tokenizer: PreTrainedTokenizerBase, merges: list[list[str]], tokens: list[str], types: list[TokenType], chat: bool
) -> Vocabulary:
    # llama.cpp joins the pair whose result scores highest, so a token's score is its place among the merges.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    for index, token in enumerate(tokens):
        if _BYTE.fullmatch(token):
            types[index] = TokenType.BYTE
        elif types[index] == TokenType.USER_DEFINED and _SPACE in token:  # runs of spaces, which merges make
            types[index] = TokenType.NORMAL
    at_start = _gains_space(tokenizer, "")
    after_special = _gains_space(tokenizer, tokenizer.eos_token or "")
    starts_special = chat and any(types[index] == TokenType.CONTROL for index in _chat_prompt(tokenizer)[:1])
    prefix = after_special if starts_special else at_start
    vocabulary = Vocabulary({"tokenizer_model": "llama", "token_scores": scores, "add_space_prefix": prefix})
    if at_start != after_special:
        exact = "a chat" if starts_special else "plain text"
        other = "text after a special token"
        if starts_special:
            other = "plain text"
        vocabulary.caveats.append(
            f"This tokenizer adds a space at a text's start only, which llama.cpp cannot do. It gives {exact} the "
            f"trained tokens; {other} may differ in its first one."
        )
    return vocabulary


def _normalizes(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether the tokenizer changes more in a text than how its spaces are written."""
    normalizer = tokenizer.backend_tokenizer.normalizer
    if normalizer is None:
        return False
    normalized: str = normalizer.normalize_str(_NORMALIZER_PROBE)
    return normalized.replace(_SPACE, " ").strip() != _NORMALIZER_PROBE


def _gains_space(tokenizer: PreTrainedTokenizerBase, before: str) -> bool:
    return _SPACE in "".join(tokenizer.tokenize(f"{before}a")).removeprefix(before)
