"""llama.cpp's own converter, a script that comes with its source, and the check of the file that it writes."""

import copy
import hashlib
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from truetune import console
from truetune.errors import InputError, RunError, first_line
from truetune.exporting.gguf_file.architecture import describe_architecture
from truetune.exporting.gguf_file.vocabulary import SPLITTERS, splitter_name
from truetune.exporting.gguf_file.weights import Weights, read_tensor, rounded_like_gguf, tensors_in, with_replacements
from truetune.exporting.merge import Merged
from truetune.model.weights.lazy import LazyTensor, value_of
from truetune.model.weights.tensor_files import LoadsDifferently
from truetune.model.writing.writer import WriteOptions, write_model
from truetune.notices import notice

_SCRIPT = "convert_hf_to_gguf.py"
_TOKENIZER = "tokenizer.ggml."


class _Place(NamedTuple):
    """Where a matrix is in a file: the tensor, its place in that tensor's stack, and the place of each of its rows."""

    tensor: str
    position: int
    rows: Tensor


class _Source(NamedTuple):
    """The places of a model's matrix: one, or two if the file has it in halves."""

    places: list[_Place]
    transposed: bool


@dataclass(frozen=True)
class Converted:
    """What the converter's file holds. `sources` has each weight that was found in it, by the weight's name."""

    model: PreTrainedModel
    architecture: str
    adds_bos: bool
    sources: dict[str, list[_Source]]

    def weights_in(self, file: Path) -> dict[str, Tensor]:
        """Return the model's weights as this file has them, which is the converter's or was quantised from it."""
        with suppress(InputError):  # a layout that the built-in writer does not know
            return Weights(self.model, describe_architecture(self.model.config)).read(file)
        notice(
            "converter_not_run",
            "truetune does not know this architecture's GGUF. The export is measured with the file's matrices, which "
            "were found by their values, and the model's other weights.",
        )
        stored = tensors_in(file)

        def matrix(source: _Source) -> Tensor:
            parts = [_matrices(read_tensor(file, stored[at.tensor]))[at.position][at.rows] for at in source.places]
            return torch.cat(parts).T if source.transposed else torch.cat(parts)

        def read(name: str, shape: torch.Size) -> Tensor:
            return torch.stack([matrix(source) for source in self.sources[name]]).reshape(shape)

        found = {
            id(weight): LazyTensor(weight.shape, torch.float32, partial(read, name, weight.shape))
            for name, weight in self.model.named_parameters()
            if name in self.sources
        }
        return with_replacements(self.model, found)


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


def check(file: Path, merged: Merged, tokenizer: PreTrainedTokenizerBase, dtype: str) -> Converted:
    """Read the converter's file, and raise `LoadsDifferently` unless it holds this model."""
    try:
        reader = gguf.GGUFReader(file)
    except Exception as error:  # numpy's errors come through
        raise LoadsDifferently(f"the converter's file cannot be read: {first_line(error)}") from None
    _check_tokenizer(reader, tokenizer, merged.spec.prompting.stop_token_ids)
    sources = _find_matrices(file, reader, merged.model, rounded_like_gguf(merged.model, dtype))
    is_sentencepiece = _value(reader, f"{_TOKENIZER}model") == "llama"  # for which llama.cpp adds it by default
    adds_bos = bool(_value(reader, f"{_TOKENIZER}add_bos_token", is_sentencepiece))
    return Converted(merged.model, str(_value(reader, "general.architecture")), adds_bos, sources)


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


def _find_matrices(
    file: Path, reader: gguf.GGUFReader, model: PreTrainedModel, expected: dict[str, Tensor]
) -> dict[str, list[_Source]]:
    """Find each of the model's matrices in the file, under whatever name, by the values of its rows.

    The converter renames tensors and reorders their rows. It also splits, joins or rescales a few, and leaves out a
    vision tower, so those are only counted.
    """
    stored: dict[bytes, _Place] = {}
    for tensor in reader.tensors:
        values = read_tensor(file, tensor)
        if not values.isfinite().all():
            raise LoadsDifferently(f"{tensor.name} in the converter's file is not finite")
        for index, matrix in enumerate(_matrices(values)):
            digest, order = _fingerprint(matrix)
            stored[digest] = _Place(tensor.name, index, order)
    text_model = {id(weight) for weight in model.get_decoder().parameters()}
    sources = {}
    found = 0
    lacking: dict[str, int] = {}
    for name, weight in model.named_parameters():
        if weight.ndim < 2:
            continue
        stack = [_source(matrix, stored) for matrix in _matrices(value_of(expected[name]))]
        if all(stack):
            sources[name] = [source for source in stack if source]
            found += weight.numel()
        elif id(weight) in text_model:
            lacking[name] = weight.numel()
    if not lacking:
        return sources
    first = next(iter(lacking))
    if sum(lacking.values()) > found:
        raise LoadsDifferently(f"the converter's file lacks most of the model's weights, such as {first}")
    notice(
        "converter_not_checked",
        f"{len(lacking):,} of the model's matrices, such as {first}, were not found in the converter's file. It may "
        "have split or rescaled them, which cannot be checked here.",
    )
    return sources


def _matrices(values: Tensor) -> Tensor:
    """View a tensor as a stack of matrices, such as those of experts. A vector has none."""
    if values.ndim > 1:
        return values.reshape(-1, *values.shape[-2:])
    return values[:0]


def _fingerprint(matrix: Tensor) -> tuple[bytes, Tensor]:
    """Return a digest that the order of the rows does not change, and the order that sorts them by their own."""
    rows = [hashlib.sha256(row).digest() for row in (matrix.half() + 0.0).contiguous().numpy()]  # + 0.0 ends -0.0
    order = sorted(range(len(rows)), key=rows.__getitem__)
    return hashlib.sha256(b"".join(sorted(rows))).digest(), torch.tensor(order, dtype=torch.long)


def _source(matrix: Tensor, stored: dict[bytes, _Place]) -> _Source | None:
    """Find a matrix: as it is, transposed, or in two halves, as fused gate and up weights are."""
    for transposed, pieces in product((False, True), (1, 2)):
        fingerprints = [_fingerprint(part) for part in (matrix.T if transposed else matrix).chunk(pieces)]
        if all(digest in stored for digest, _ in fingerprints):
            places = [(stored[digest], order) for digest, order in fingerprints]
            return _Source(
                [_Place(at.tensor, at.position, at.rows[order.argsort()]) for at, order in places], transposed
            )
    return None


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
