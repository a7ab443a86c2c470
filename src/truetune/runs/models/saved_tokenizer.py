"""A result's tokenizer: its original files where they still hold, and checked by loading them as users will."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from truetune import console, files
from truetune.data.tokenizers.overrides import PROBE
from truetune.errors import first_line
from truetune.model.verification import LoadsDifferently
from truetune.model.weights.folder import TOKENIZER_FILES, write_json

_CONFIG, _GENERIC = "tokenizer_config.json", "PreTrainedTokenizerFast"
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
_PINNED = '''"""transformers picks a tokenizer class by the model's type unless one is named here."""

from transformers import PreTrainedTokenizerFast


class SavedTokenizer(PreTrainedTokenizerFast):
    pass
'''


def write_tokenizer(folder: Path, tokenizer: Any, origin: Path | None, trust_remote_code: bool) -> None:
    """Call it once config.json is there, which has a say in the class. `origin` holds the files that it came from."""
    fault: str | None = "it has no files"
    for file in tokenizer_files(origin) if origin else ():
        (shutil.copytree if file.is_dir() else shutil.copyfile)(file, folder / file.name)
    steps = [_unchanged, _with_roles_and_template] if (folder / _CONFIG).is_file() else []
    for step in [*steps, _with_vocabulary, _alone, _pinned]:
        if step(folder, tokenizer) and (fault := _fault(folder, tokenizer, trust_remote_code)) is None:
            return
    raise LoadsDifferently(f"its tokenizer differs: {fault}")


def tokenizer_files(folder: Path) -> list[Path]:
    return sorted({file for pattern in TOKENIZER_FILES for file in folder.glob(pattern)})


def _unchanged(folder: Path, tokenizer: Any) -> bool:
    return True


def _with_roles_and_template(folder: Path, tokenizer: Any) -> bool:
    for file in (folder / name for name in (_CONFIG, "special_tokens_map.json")):
        if file.is_file():
            values = json.loads(text := file.read_text(encoding="utf-8"))
            for role in _ROLES:
                stored, token = values.get(role), getattr(tokenizer, role)
                if token is not None and token != (stored.get("content") if isinstance(stored, dict) else stored):
                    values[role] = token
            if file.name == _CONFIG:
                for name in ("chat_template.jinja", "additional_chat_templates"):
                    files.remove(folder / name)
                values.pop("chat_template", None)
                tokenizer.save_chat_templates(folder, values, None, True)
            write_json(file, values, text)
    if (legacy := folder / "chat_template.json").is_file() and tokenizer.chat_template:  # processors read this first
        write_json(legacy, {"chat_template": tokenizer.get_chat_template()}, legacy.read_text(encoding="utf-8"))
    return True


def _with_vocabulary(folder: Path, tokenizer: Any) -> bool:
    """New tokens. The original's keys stay, and its class, which older versions of transformers know."""
    before = json.loads((folder / _CONFIG).read_bytes()) if (folder / _CONFIG).is_file() else {}
    for name in ("added_tokens.json", "special_tokens_map.json"):
        files.remove(folder / name)
    tokenizer.save_pretrained(folder)
    values = before | json.loads((folder / _CONFIG).read_bytes())
    if "added_tokens_decoder" in values:
        added = tokenizer.added_tokens_decoder.items()
        values["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in added}
    if isinstance(values.get("extra_special_tokens"), list):  # transformers 4 takes a list under this name alone
        values["additional_special_tokens"] = values.pop("extra_special_tokens")
    own = _GENERIC if values["tokenizer_class"] == "TokenizersBackend" else values["tokenizer_class"]
    values["tokenizer_class"] = before.get("tokenizer_class") or own
    for key in ("is_local", "local_files_only"):
        values.pop(key, None)
    write_json(folder / _CONFIG, values)
    return True


def _alone(folder: Path, tokenizer: Any) -> bool:
    for file in tokenizer_files(folder):
        files.remove(file)
    return _with_vocabulary(folder, tokenizer)


def _pinned(folder: Path, tokenizer: Any) -> bool:
    """With an `auto_map`, the class that tokenizer_config.json names is used. Its code need not be trusted or run."""
    if not (folder / "tokenizer.json").is_file():
        return False
    auto_map = {"AutoTokenizer": [None, "tokenization_saved.SavedTokenizer"]}
    values = json.loads((folder / _CONFIG).read_bytes()) | {"tokenizer_class": _GENERIC, "auto_map": auto_map}
    write_json(folder / _CONFIG, values)
    (folder / "tokenization_saved.py").write_text(_PINNED, encoding="utf-8")
    console.notice(
        "transformers' tokenizer class for this model would override tokenizer.json and give other ids, "
        f"so {_CONFIG} names a plain one. Keep its auto_map."
    )
    return True


def _fault(folder: Path, tokenizer: Any, trust_remote_code: bool) -> str | None:
    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exception
        return first_line(error)
    ours, theirs = _behaviour(tokenizer), _behaviour(loaded)
    return next((f"it has other {what}" for what in ours if ours[what] != theirs[what]), None)


def _behaviour(tokenizer: Any) -> dict[str, Any]:
    vocabulary = tokenizer.get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.get)
    words = tokenizer.convert_tokens_to_string(tokens[:: len(tokens) // 500 + 1])
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    marked = "".join(f"{token}a {token} b\n" for token in added[:50] + added[-50:])
    return {
        "tokens": vocabulary,
        "special tokens": [getattr(tokenizer, role) for role in _ROLES],
        "chat templates": tokenizer.chat_template or None,
        "ids for the same text": [tokenizer.encode(text) for text in (PROBE, words, marked)],
    }
