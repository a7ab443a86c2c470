"""The run's tokenizer, from a Hub id, a folder, or the files that pre-training tools leave."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truetune.config import ModelSettings
from truetune.data.sources.formats.text_files import open_text
from truetune.data.tokenizers.overrides import complete_tokenizer
from truetune.errors import InputError, first_line, require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NAME_ONE = (
    "Set `tokenizer` to a Hub id, a folder, tokenizer.json, vocab.json beside merges.txt, or a SentencePiece model."
)
_END_TOKENS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[EOS]")


def load_tokenizer(
    settings: ModelSettings, model_source: str | None, commit: str | None = None
) -> "PreTrainedTokenizerBase":
    """Load `settings.tokenizer` if it is given, else the model's, and add `settings.new_tokens`.

    `commit` is that of `model_source` on the Hub, if it is known.
    """
    source = settings.tokenizer or model_source
    if not source:
        raise InputError("No tokenizer is named, and the model brings none.", remedy=_NAME_ONE)
    revision = settings.model_revision if source == settings.model else None
    if commit and source == model_source:
        revision = commit
    try:
        tokenizer = _load(source, revision, settings.trust_remote_code)
    except InputError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"Cannot load a tokenizer from {source}: {first_line(error)}", remedy=_NAME_ONE) from None
    # For a folder that holds a config and no vocabulary, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"{source} holds no tokenizer.", remedy=_NAME_ONE)
    tokenizer.add_tokens(list(settings.new_tokens))
    for role, token in (settings.special_tokens or {}).items():
        if token not in tokenizer.get_vocab():
            text = f"special_tokens: the tokenizer has no token {token!r}."
            raise InputError(text, settings=["special_tokens"], remedy="Add it with `new_tokens`.")
        tokenizer.add_special_tokens({role: token})
    return tokenizer


def _load(source: str, revision: str | None, trust_remote_code: bool) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    path = Path(source).expanduser()
    if path.is_file():
        return _from_file(path)
    if path.is_dir():
        if not any((path / name).exists() for name in ("tokenizer_config.json", "config.json")):
            return _from_file(_only_file(path))
        source = str(path)
    elif source.startswith((".", "/", "~")) or path.suffix in (".json", ".txt", ".model"):
        raise InputError(f"The tokenizer {source} does not exist.", remedy=_NAME_ONE)
    tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
    return complete_tokenizer(tokenizer, source, revision)


def _only_file(folder: Path) -> Path:
    for pattern in ("tokenizer.json", "*vocab.json", "encoder.json", "*.model"):
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            raise InputError(f"{folder} holds {found[0].name} and {found[1].name}.", remedy="Name one as `tokenizer`.")
        if found:
            return found[0]
    raise InputError(f"{folder} holds no tokenizer.", remedy=_NAME_ONE)


def _from_file(path: Path) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if path.suffix in (".txt", ".bpe"):
        return _byte_pairs(_beside(path, "merges.txt", "vocab.json", "encoder.json"), path)
    if path.suffix != ".json":
        return _sentencepiece(path)
    if not isinstance(json.loads(path.read_bytes()).get("model"), dict):
        return _byte_pairs(path, _beside(path, "vocab.json", "merges.txt", "vocab.bpe"))
    if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").exists():
        return complete_tokenizer(AutoTokenizer.from_pretrained(path.parent), str(path.parent))
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path))
    vocabulary = tokenizer.get_vocab()
    tokenizer.eos_token = next((token for token in _END_TOKENS if token in vocabulary), None)
    return tokenizer


def _beside(path: Path, own: str, other: str, older: str) -> Path:
    """The second file of a vocabulary: gpt2-vocab.json goes with gpt2-merges.txt."""
    for name in (path.name.replace(own, other), other, older):
        if name != path.name and path.with_name(name).is_file():
            return path.with_name(name)
    raise InputError(f"The tokenizer {path} needs its {other} in the same folder.")


def _byte_pairs(vocabulary_file: Path, merges_file: Path) -> "PreTrainedTokenizerBase":
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = json.loads(vocabulary_file.read_bytes())
    with merges_file.open("rb") as file, open_text(file) as lines:
        merges: list[Any] = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    if not all(type(index) is int for index in vocabulary.values()):
        raise InputError(f"{vocabulary_file} must map each token to a whole number.")
    # Without its merge a token is never produced, and nothing fails. Special tokens have none.
    if len(merges) < sum(len(token) > 1 and not token.startswith(("<", "[")) for token in vocabulary) * 0.9:
        raise InputError(f"{merges_file} has too few merges for {vocabulary_file.name}. Is it cut short?")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    end = next((token for token in _END_TOKENS if token in vocabulary), _END_TOKENS[0])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=end, eos_token=end)


def _sentencepiece(path: Path) -> "PreTrainedTokenizerBase":
    require("sentencepiece", "sentencepiece", "A SentencePiece tokenizer")
    from truetune.data.tokenizers.sentence_pieces import convert

    return convert(path)
