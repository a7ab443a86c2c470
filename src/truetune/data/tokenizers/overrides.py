"""Where the tokenizer that transformers loads is not all that a model's files say."""

import json
from pathlib import Path
from typing import Any

from truetune import console
from truetune.errors import InputError, first_line

PROBE = "He's I'LL camelCase the river 1234567 a1.5 (x)\n/y!\r\n\n  z \t\n w  Привет 漢字 नमस्ते café e\u0301 🙂 $%  end"


def complete_tokenizer(tokenizer: Any, source: str, revision: str | None = None) -> Any:
    """Take a template that only a processor would read, and say if the class has replaced tokenizer.json's rules."""
    for name in ("chat_template.json", "processor_config.json"):
        if not tokenizer.chat_template and (file := _find(source, name, revision)):
            try:
                values = json.loads(file.read_bytes())
                optional = name == "processor_config.json"
                tokenizer.chat_template = values.get("chat_template") if optional else values["chat_template"]
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise InputError(f"{file} holds no chat template ({first_line(error)}). Mend or remove it.") from None
    rebuilds = hasattr(tokenizer, "backend_tokenizer") and type(tokenizer).__name__ != "TokenizersBackend"
    if rebuilds and (file := _find(source, "tokenizer.json", revision)):
        from tokenizers import Tokenizer

        stored = Tokenizer.from_file(str(file))
        stored.no_padding()
        stored.no_truncation()
        if stored.encode(PROBE, add_special_tokens=False).ids != tokenizer.encode(PROBE, add_special_tokens=False):
            console.notice(
                f"transformers loads the tokenizer of {source} as {type(tokenizer).__name__}, whose own rules override "
                "tokenizer.json and give some text other ids. To train with the file's rules, copy it into a "
                "folder of its own and pass that as --tokenizer."
            )
    return tokenizer


def _find(source: str, name: str, revision: str | None) -> Path | None:
    from transformers.utils import cached_file

    try:
        found = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    except OSError:
        return None
    return Path(found) if found else None
