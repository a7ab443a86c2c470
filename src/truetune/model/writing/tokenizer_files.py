"""A result's tokenizer: its original files where they still hold, and checked by loading them as users will."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from truetune import files
from truetune.data.tokenizers.overrides import PROBE
from truetune.errors import first_line
from truetune.model.weights.tensor_files import LoadsDifferently
from truetune.notices import notice

TOKENIZER_FILES = (
    *("tokenizer*", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", "additional_chat_templates", "*.model", "*.tiktoken", "tekken.json", "tokenization_*.py"),
)
_CONFIG = "tokenizer_config.json"
_GENERIC = "PreTrainedTokenizerFast"
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
_PINNED = '''"""transformers picks a tokenizer class by the model's type unless one is named here."""

from transformers import PreTrainedTokenizerFast


class SavedTokenizer(PreTrainedTokenizerFast):
    pass
'''


def write_tokenizer(
    folder: Path, tokenizer: PreTrainedTokenizerBase, origin: Path | None, trust_remote_code: bool
) -> None:
    """Write a tokenizer, whose first files are in `origin`. config.json, which picks its class, must be there."""
    expected = _behaviour(tokenizer)
    difference = None
    for _ in _attempts(folder, tokenizer, origin):
        difference = _difference(folder, expected, trust_remote_code)
        if difference is None:
            return
    raise LoadsDifferently(f"its tokenizer differs: {difference}")


def tokenizer_files(folder: Path) -> list[Path]:
    """List a folder's files that belong to its tokenizer."""
    return sorted({file for pattern in TOKENIZER_FILES for file in folder.glob(pattern)})


def _attempts(folder: Path, tokenizer: PreTrainedTokenizerBase, origin: Path | None) -> Iterator[None]:
    """Write the files in one way after another, each further from the originals, and pause after each."""
    for file in tokenizer_files(origin) if origin else ():
        copy = shutil.copytree if file.is_dir() else shutil.copyfile
        copy(file, folder / file.name)
    if (folder / _CONFIG).is_file():
        yield
        _put_roles_and_template(folder, tokenizer)
        yield
    _put_vocabulary(folder, tokenizer)
    yield
    for file in tokenizer_files(folder):
        files.remove(file)
    _put_vocabulary(folder, tokenizer)
    yield
    if (folder / "tokenizer.json").is_file():
        _pin_class(folder)
        yield


def _put_roles_and_template(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    for file in (folder / _CONFIG, folder / "special_tokens_map.json"):
        if not file.is_file():
            continue
        text = file.read_text(encoding="utf-8")
        values = json.loads(text)
        for role in _ROLES:
            stored = values.get(role)
            content = stored.get("content") if isinstance(stored, dict) else stored
            if getattr(tokenizer, role) not in (None, content):
                values[role] = getattr(tokenizer, role)
        if file.name == _CONFIG:
            files.remove(folder / "chat_template.jinja")
            files.remove(folder / "additional_chat_templates")
            values.pop("chat_template", None)
            tokenizer.save_chat_templates(folder, values, None, True)
        files.write_json(file, values, text)
    legacy = folder / "chat_template.json"  # processors read this first
    if legacy.is_file() and tokenizer.chat_template:
        files.write_json(legacy, {"chat_template": tokenizer.get_chat_template()}, legacy.read_text(encoding="utf-8"))


def _put_vocabulary(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write new tokens. The original's keys stay, and its class, which older versions of transformers know."""
    before = {}
    if (folder / _CONFIG).is_file():
        before = json.loads((folder / _CONFIG).read_bytes())
    files.remove(folder / "added_tokens.json")
    files.remove(folder / "special_tokens_map.json")
    tokenizer.save_pretrained(folder)
    values = before | json.loads((folder / _CONFIG).read_bytes())
    if "added_tokens_decoder" in values:
        added = tokenizer.added_tokens_decoder.items()
        values["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in added}
    if isinstance(values.get("extra_special_tokens"), list):  # transformers 4 takes a list under this name alone
        values["additional_special_tokens"] = values.pop("extra_special_tokens")
    if values["tokenizer_class"] == "TokenizersBackend":
        own_class = _GENERIC
    else:
        own_class = values["tokenizer_class"]
    values["tokenizer_class"] = before.get("tokenizer_class") or own_class
    values.pop("is_local", None)
    values.pop("local_files_only", None)
    files.write_json(folder / _CONFIG, values)


def _pin_class(folder: Path) -> None:
    """With an `auto_map`, the class that tokenizer_config.json names is used. Its code need not be trusted or run."""
    auto_map = {"AutoTokenizer": [None, "tokenization_saved.SavedTokenizer"]}
    values = json.loads((folder / _CONFIG).read_bytes()) | {"tokenizer_class": _GENERIC, "auto_map": auto_map}
    files.write_json(folder / _CONFIG, values)
    (folder / "tokenization_saved.py").write_text(_PINNED, encoding="utf-8")
    notice(
        "tokenizer_pinned",
        "transformers' tokenizer class for this model would override tokenizer.json and give other ids, "
        f"so {_CONFIG} names a plain one. Keep its auto_map.",
    )


def _difference(folder: Path, expected: dict[str, object], trust_remote_code: bool) -> str | None:
    """Load the files, and say how that tokenizer differs."""
    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exception
        return first_line(error)
    found = _behaviour(loaded)
    return next((f"it has other {what}" for what in expected if expected[what] != found[what]), None)


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
    vocabulary = tokenizer.get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.__getitem__)
    words = tokenizer.convert_tokens_to_string(tokens[:: len(tokens) // 500 + 1])
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    marked = "".join(f"{token}a {token} b\n" for token in added[:50] + added[-50:])
    return {
        "tokens": vocabulary,
        "special tokens": [getattr(tokenizer, role) for role in _ROLES],
        "chat templates": tokenizer.chat_template or None,
        "ids for the same text": [tokenizer.encode(text) for text in (PROBE, words, marked)],
    }
