"""llama.cpp's own converter, a script that comes with its source."""

import copy
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import gguf

from truetune import console
from truetune.errors import InputError, RunError
from truetune.exporting.gguf_file.vocabulary import SPLITTERS, splitter_name
from truetune.exporting.merge import Merged, write_folder
from truetune.model.stop_tokens import stop_token_ids

_SCRIPT = "convert_hf_to_gguf.py"
_TOKENIZER = "tokenizer.ggml."


def find(named: str | Path | None) -> Path | None:
    """The script that is named, or the one in the folder that is named, or the one on PATH."""
    if not named:
        return Path(found) if (found := shutil.which(_SCRIPT)) else None
    path = Path(named).expanduser()
    if not (script := path / _SCRIPT if path.is_dir() else path).is_file():
        raise InputError(f"converter: {script} does not exist. Name llama.cpp's folder, or its {_SCRIPT}.")
    return script


def convert(script: Path, merged: Merged, tokenizer: Any, file: Path, dtype: str) -> None:
    console.say(f"Converting with {script}")
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        ending = _ending_turns_with_eos(tokenizer, stop_token_ids(merged.model.generation_config))
        write_folder(merged, ending, Path(folder), "fp32", cast_unchanged=False)
        command = [sys.executable, str(script), folder, "--outfile", str(file), "--outtype", dtype]
        done = subprocess.run([*command, "--model-name", "model"], capture_output=True, text=True, errors="replace")
    if done.returncode or not file.is_file():
        file.unlink(missing_ok=True)
        cause = done.stderr.strip().rpartition("\n")[2][:300] or f"exit status {done.returncode}"
        raise RunError(f"llama.cpp's converter failed: {cause.rstrip('.')}.")


def read_tokenizer(file: Path) -> dict[str, Any]:
    """The single values under `tokenizer.ggml.` in a file."""
    fields = gguf.GGUFReader(file).fields.items()
    single = {key: field for key, field in fields if key.startswith(_TOKENIZER) and len(field.types) == 1}
    values = {key.removeprefix(_TOKENIZER): field.contents() for key, field in single.items()}
    return {"add_bos_token": values.get("model") == "llama"} | values  # llama.cpp's default for SentencePiece


def fault(written: dict[str, Any], tokenizer: Any) -> str | None:
    """The converter knows a tokenizer by a checksum of one text, which two different ones can share."""
    with suppress(InputError):
        if (named := written.get("pre")) in SPLITTERS and named != (actual := splitter_name(tokenizer)):
            return f"llama.cpp's converter cuts text into words as {named} does, but the model was trained as {actual}."
    return None


def _ending_turns_with_eos(tokenizer: Any, stops: list[int]) -> Any:
    """The converter keeps one stop token, the tokenizer's EOS, so that must be the one that ends an answer."""
    if len(stops) < 2 or not tokenizer.chat_template or "eos_token" in tokenizer.get_chat_template():
        return tokenizer
    template = tokenizer.get_chat_template()
    printed = [token for token in tokenizer.convert_ids_to_tokens(stops) if token in template]
    if not printed or tokenizer.eos_token in printed:
        return tokenizer
    changed = copy.deepcopy(tokenizer)
    changed.eos_token = printed[0]
    return changed
