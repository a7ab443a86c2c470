"""llama.cpp's own quantiser, and its program that measures which weights matter on the run's rows."""

import os
import shutil
import subprocess
from math import prod
from pathlib import Path

import gguf
import torch

from truetune import console
from truetune.errors import InputError, RunError
from truetune.exporting.gguf_file import WITHOUT_LLAMA_CPP
from truetune.exporting.gguf_file.weights import Type
from truetune.exporting.rows import Calibration
from truetune.exporting.writer import ExportOptions
from truetune.model.spec import ModelSpec
from truetune.notices import notice

_IMPORTANCE = "importance.gguf"
_ROWS = "rows.txt"
_CHUNK_TOKENS = 512
_SUPER_BLOCK = 256  # the length that the K and IQ types divide a row into
_SMALL_BLOCKS = ("q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl")


class Quantizer:
    """Makes one of llama.cpp's small types of a 16-bit file. Making one finds the programs, or says how to get them."""

    def __init__(self, spec: ModelSpec, options: ExportOptions, rows: Calibration | None) -> None:
        self._spec = spec
        self._dtype = str(options.dtype)
        self._rows = rows
        self._quantize = _find("llama-quantize", options)
        self._imatrix = _find("llama-imatrix", options) if rows else None
        if rows is None and self._dtype.startswith(("iq2", "iq3_x")):
            raise InputError(
                f"llama.cpp makes {self._dtype} only with rows to calibrate on.",
                remedy="Name some with `calibration_data`, or choose a wider `dtype`.",
            )

    def __str__(self) -> str:
        if self._rows:
            return f"with an importance matrix from {self._rows}"
        return "with no importance matrix"

    def run(self, wide: Path, file: Path) -> None:
        """Write `file`. The programs run beside `wide`, as they would keep any longer path of theirs in the file."""
        arguments = []
        if self._rows:
            self._measure_importance(wide, self._rows)
            arguments = ["--imatrix", _IMPORTANCE]
        console.say(f"Quantising to {self._dtype} with {self._quantize}")
        arguments += [wide.name, file.name, self._dtype.upper(), str(torch.get_num_threads())]
        _run(self._quantize, arguments, wide.with_name(file.name)).rename(file)

    def say_if_wider(self, tensors: list[gguf.ReaderTensor]) -> None:
        """llama.cpp falls back to a wider type for rows that its blocks do not divide, as in many small models."""
        matrices = [tensor for tensor in tensors if tensor.tensor_type != Type.F32]
        wider = [tensor for tensor in matrices if tensor.shape[0] % _SUPER_BLOCK]
        if not wider or self._dtype in _SMALL_BLOCKS:
            return
        kinds = ", ".join(sorted({tensor.tensor_type.name for tensor in wider}))
        bits = 8 * sum(tensor.n_bytes for tensor in matrices) / sum(prod(tensor.shape) for tensor in matrices)
        notice(
            "gguf_stays_wider",
            f"{len(wider)} of {len(matrices)} matrices are {kinds}, since {self._dtype} needs rows whose length is a "
            f"multiple of {_SUPER_BLOCK}. The file has {bits:.1f} bits a weight.",
        )

    def _measure_importance(self, wide: Path, rows: Calibration) -> None:
        assert self._imatrix is not None
        console.say(f"Measuring an importance matrix on {rows}")
        tokenizer = self._spec.tokenizer
        text = "".join(tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in rows.sequences)
        chunk = min(_CHUNK_TOKENS, self._spec.position_limit or _CHUNK_TOKENS)
        # It needs two whole chunks, and drops what is left over at the end.
        repeats = 1 + 3 * chunk // sum(map(len, rows.sequences))
        wide.with_name(_ROWS).write_bytes(text.encode() * repeats)
        arguments = ["-m", wide.name, "-f", _ROWS, "-o", _IMPORTANCE, "-c", str(chunk), "-b", str(chunk)]
        arguments += ["--parse-special", "--no-ppl", "-t", str(torch.get_num_threads())]
        _run(self._imatrix, arguments, wide.with_name(_IMPORTANCE))


def _find(name: str, options: ExportOptions) -> Path:
    """Look in llama.cpp's folder, whether it is a release or a checkout that was built, and else on PATH."""
    search = None
    place = "on PATH"
    if options.llama_cpp:
        folder = Path(options.llama_cpp).expanduser()
        search = os.pathsep.join(str(folder / part) for part in ("", "bin", "build/bin"))
        place = f"in {folder}"
    found = shutil.which(name, path=search)
    if found is None:
        raise InputError(
            f"{options.dtype} is made by llama.cpp's {name}, which is not {place}. Get it with "
            '"conda install -c conda-forge llama.cpp", "brew install llama.cpp" or "winget install llama.cpp", or from '
            f"https://github.com/ggml-org/llama.cpp/releases. "
            f"These types need no program: {', '.join(WITHOUT_LLAMA_CPP)}.",
            remedy="Put it on PATH, or name its folder in `llama_cpp`.",
            code="no_llama_cpp",
        )
    return Path(found).absolute()


def _run(program: Path, arguments: list[str], output: Path) -> Path:
    done = subprocess.run(
        [program, *arguments],
        cwd=output.parent,
        capture_output=True,
        text=True,
        errors="replace",
        stdin=subprocess.DEVNULL,
    )
    if done.returncode or not output.is_file():
        lines = done.stderr.strip().splitlines()
        errors = [line for line in lines if "error" in line.lower() or "failed" in line.lower()]
        cause = next(iter(errors or lines[-1:]), f"exit status {done.returncode}")
        raise RunError(f"{program} failed: {cause[:300].rstrip('.')}. A newer llama.cpp may know this model.")
    return output
