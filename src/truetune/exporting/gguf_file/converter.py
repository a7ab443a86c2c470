"""llama.cpp's own converter, a script that comes with its source, and the check of the file that it writes."""

import copy
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from truetune import console
from truetune.errors import InputError, RunError, first_line
from truetune.exporting.gguf_file.architecture import describe_architecture
from truetune.exporting.gguf_file.vocabulary import SPLITTERS, splitter_name
from truetune.exporting.gguf_file.weights import Weights, read_tensor, rounded_like_gguf
from truetune.exporting.merge import Merged
from truetune.model.weights.lazy import value_of
from truetune.model.weights.tensor_files import LoadsDifferently
from truetune.model.writing.writer import WriteOptions, write_model
from truetune.notices import notice

_SCRIPT = "convert_hf_to_gguf.py"
_TOKENIZER = "tokenizer.ggml."
_ROW_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Converted:
    """What the converter's file holds: the weights by their names in the model, and whether it adds BOS."""

    weights: dict[str, Tensor]
    adds_bos: bool


def named_script(name: str | Path) -> Path:
    """Return the script that is named, or the one in the folder that is named."""
    path = Path(name).expanduser()
    script = path / _SCRIPT if path.is_dir() else path
    if not script.is_file():
        raise InputError(f"converter: {script} does not exist.", remedy="Name llama.cpp's folder in `converter`.")
    return script


def script_on_path() -> Path | None:
    """Return the converter, if it is on PATH."""
    found = shutil.which(_SCRIPT)
    return Path(found) if found else None


def convert(script: Path, merged: Merged, file: Path, dtype: str) -> None:
    """Write the model in fp32 to a temporary folder, and run the converter on that."""
    console.say(f"Converting with {script}")
    spec = merged.spec
    spec = spec.prompted(tokenizer=_ending_turns_with_eos(spec.tokenizer, list(spec.prompting.stop_token_ids)))
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        write_model(Path(folder), merged.model, spec, WriteOptions(changed=merged.changed, dtype=torch.float32))
        command = [sys.executable, str(script), folder, "--outfile", str(file), "--outtype", dtype]
        done = subprocess.run([*command, "--model-name", "model"], capture_output=True, text=True, errors="replace")
    if done.returncode or not file.is_file():
        cause = done.stderr.strip().rpartition("\n")[2][:300] or f"exit status {done.returncode}"
        raise RunError(f"llama.cpp's converter failed: {cause.rstrip('.')}.")


def read_back(file: Path, merged: Merged, tokenizer: PreTrainedTokenizerBase, dtype: str) -> Converted:
    """Read the converter's file, and raise `LoadsDifferently` unless it holds this model."""
    try:
        reader = gguf.GGUFReader(file)
    except Exception as error:  # numpy's errors come through
        raise LoadsDifferently(f"the converter's file cannot be read: {first_line(error)}") from None
    _check_tokenizer(reader, tokenizer, merged.spec.prompting.stop_token_ids)
    expected = rounded_like_gguf(merged.model, dtype)
    _check_matrices(file, reader, merged.model, expected)
    is_sentencepiece = _value(reader, f"{_TOKENIZER}model") == "llama"  # for which llama.cpp adds it by default
    adds_bos = bool(_value(reader, f"{_TOKENIZER}add_bos_token", is_sentencepiece))
    with suppress(InputError):  # a layout that the built-in writer does not know
        return Converted(Weights(merged.model, describe_architecture(merged.model.config), dtype).read(file), adds_bos)
    notice(
        "converter_not_run",
        "truetune cannot run this architecture's GGUF. Its matrices were compared with the model's, and the drift is "
        "that of the same rounding.",
    )
    return Converted(expected, adds_bos)


def _value(reader: gguf.GGUFReader, key: str, default: object = None) -> object:
    if key in reader.fields:
        return reader.fields[key].contents()
    return default


def _check_tokenizer(reader: gguf.GGUFReader, tokenizer: PreTrainedTokenizerBase, stops: tuple[int, ...]) -> None:
    tokens = _value(reader, f"{_TOKENIZER}tokens", [])
    if not isinstance(tokens, list) or len(tokens) < tokenizer.vocab_size:
        raise LoadsDifferently("the converter's file lacks some of the tokenizer's tokens")
    for index, added in tokenizer.added_tokens_decoder.items():
        if added.special and index < len(tokens) and tokens[index] != added.content:
            raise LoadsDifferently(f"the converter's file has {tokens[index]!r} in place of {added.content!r}")
    if tokenizer.chat_template and _value(reader, "tokenizer.chat_template") != tokenizer.get_chat_template():
        raise LoadsDifferently("the converter's file does not have the trained chat template")
    ends = {_value(reader, f"{_TOKENIZER}{kind}_token_id") for kind in ("eos", "eot", "eom")}
    missing = [token for token in stops if token not in ends]
    if missing:
        listed = " ".join(tokenizer.convert_ids_to_tokens(missing))
        notice(
            "gguf_differs", f"The converter's file does not name every stop token. Give llama.cpp these too: {listed}"
        )
    # The converter knows a tokenizer by a checksum of one text, which two different ones can share.
    named = _value(reader, f"{_TOKENIZER}pre")
    with suppress(InputError):
        if named in SPLITTERS and named != splitter_name(tokenizer):
            notice(
                "gguf_differs",
                f"llama.cpp's converter cuts text into words as {named} does, but the model was trained as "
                f"{splitter_name(tokenizer)}. Some text gets other tokens.",
            )


def _check_matrices(file: Path, reader: gguf.GGUFReader, model: PreTrainedModel, expected: dict[str, Tensor]) -> None:
    """Find each of the model's matrices in the file, under whatever name, by the lengths of its rows.

    The converter renames tensors and reorders their rows. It also splits, joins or rescales a few, and leaves out a
    vision tower, so those are only counted.
    """
    stored: dict[int, list[Tensor]] = {}
    for tensor in reader.tensors:
        values = read_tensor(file, tensor)
        if not values.isfinite().all():
            raise LoadsDifferently(f"{tensor.name} in the converter's file is not finite")
        for matrix in _matrices(values):
            stored.setdefault(matrix.numel(), []).append(_row_lengths(matrix))
    text_model = {id(weight) for weight in model.get_decoder().parameters()}
    found = 0
    lacking: dict[str, int] = {}
    for name, weight in model.named_parameters():
        if weight.ndim < 2 or id(weight) not in text_model:
            continue
        if all(_is_among(matrix, stored) for matrix in _matrices(value_of(expected[name]))):
            found += weight.numel()
        else:
            lacking[name] = weight.numel()
    if not lacking:
        return
    first = next(iter(lacking))
    if sum(lacking.values()) > found:
        raise LoadsDifferently(f"the converter's file lacks most of the model's weights, such as {first}")
    notice(
        "converter_not_checked",
        f"{len(lacking):,} of the model's matrices, such as {first}, were not found in the converter's file. It may "
        "have split or rescaled them, which cannot be checked here.",
    )


def _matrices(values: Tensor) -> Tensor:
    """View a tensor as a stack of matrices, such as those of experts. A vector has none."""
    if values.ndim > 1:
        return values.reshape(-1, *values.shape[-2:])
    return values[:0]


def _row_lengths(matrix: Tensor) -> Tensor:
    return matrix.norm(dim=1).sort().values


def _is_among(matrix: Tensor, stored: dict[int, list[Tensor]]) -> bool:
    """Whether the file has this matrix: as it is, transposed, or in two halves, as fused gate and up weights are."""

    def has(part: Tensor) -> bool:
        lengths = _row_lengths(part)
        candidates = (each for each in stored.get(part.numel(), ()) if each.shape == lengths.shape)
        return any(torch.allclose(each, lengths, rtol=_ROW_TOLERANCE, atol=0) for each in candidates)

    return any(has(form) or all(map(has, form.chunk(2))) for form in (matrix, matrix.T))


def _ending_turns_with_eos(tokenizer: PreTrainedTokenizerBase, stops: list[int]) -> PreTrainedTokenizerBase:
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
