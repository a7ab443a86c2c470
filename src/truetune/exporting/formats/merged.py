"""A folder of safetensors that transformers and vLLM load: plain, or quantised as compressed-tensors."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from truetune.core.schemes import SCHEMES
from truetune.errors import InputError
from truetune.exporting.writer import ExportOptions, Format, Offer, Writer
from truetune.notices import notice

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from truetune.exporting.merge import Merged
    from truetune.model.spec import ModelSpec


class SafetensorsWriter(Writer):
    """Weights that the run left alone are cast only if a `dtype` is asked for."""

    def write(self, merged: Merged, folder: Path) -> PreTrainedModel:
        from truetune.model.precision import DTYPES
        from truetune.model.writing.configs import say_files_left_out
        from truetune.model.writing.writer import WriteOptions, write_model

        dtype = DTYPES[self.type_name(merged)]
        options = WriteOptions(changed=merged.changed, dtype=dtype, cast_unchanged=self.options.dtype is not None)
        stored = write_model(folder, merged.model, merged.spec, options)
        assert stored is not None
        say_files_left_out(merged.spec)
        return stored.model()


def _choose_writer(spec: ModelSpec, options: ExportOptions) -> Writer:
    """Return the writer of plain weights, or of a scheme: the one that is asked for, or else the run's `qat`."""
    from truetune.exporting.compressed.writer import CompressedWriter

    scheme = str(options.quantize or spec.qat or "none").lower()
    if scheme == "none":
        for name in ("calibration_data", "calibration_tokens", "device"):
            if getattr(options, name) is not None:
                text = f"{name} has no effect on an export that is not quantised."
                raise InputError(text, remedy="Set `quantize`, or leave it out.", settings=[name])
        return SafetensorsWriter(spec, options)
    if scheme not in SCHEMES:
        text = f"quantize must be one of {', '.join(SCHEMES)} or none; got {options.quantize!r}."
        raise InputError(text, settings=["quantize"])
    if not options.quantize:
        text = f"The run was trained with qat, so it is exported in {scheme}."
        notice("inherited", text, remedy="For the same values as plain weights, set `quantize=none`.")
    elif spec.qat and spec.qat != scheme:
        text = f"The run was trained for {spec.qat}, so {scheme} rounds its weights a second time."
        notice("rounded_twice", text, remedy="For the very model that was trained, leave `quantize` out.")
    return CompressedWriter(spec, replace(options, quantize=scheme))


MERGED = Format(
    name="merged",
    summary="one whole model, for transformers or vLLM",
    writer=_choose_writer,
    dtypes=("fp32", "bf16", "fp16"),
    spellings={"f32": "fp32", "float32": "fp32", "bfloat16": "bf16", "f16": "fp16", "float16": "fp16"},
    takes=("quantize", "calibration_data", "calibration_tokens", "device"),
    offers=(
        Offer("One whole model, for transformers or vLLM"),
        *(Offer(f"For vLLM, with {words} ({name})", quantize=name) for name, words in SCHEMES.items()),
    ),
)
