"""The writer of a quantised export. Each block's codes wait on disk, so memory does not grow with the model's depth."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune import console
from truetune.distributed.world import choose_device
from truetune.errors import InputError, RunError, is_out_of_memory
from truetune.exporting.compressed.blocks import Quantized, quantize_block
from truetune.exporting.compressed.packing import Packer
from truetune.exporting.compressed.walk import Call, walk
from truetune.exporting.merge import Merged
from truetune.exporting.rows import DEFAULT_TOKENS, Calibration, calibration_rows, find_probe
from truetune.exporting.writer import ExportOptions, Writer
from truetune.model.experts.routed import is_experts
from truetune.model.layers.blocks import in_block
from truetune.model.loading import skeleton
from truetune.model.precision import DTYPES
from truetune.model.quantization import require_compressed_tensors
from truetune.model.schemes import stored
from truetune.model.schemes.arithmetic import Float4, Scheme
from truetune.model.schemes.coverage import coverage_of
from truetune.model.spec import ModelSpec
from truetune.model.weights.lazy import LazyTensor, value_of
from truetune.model.weights.tensor_files import open_tensors, write_tensors
from truetune.model.writing.configs import say_files_left_out
from truetune.model.writing.layout import Layout
from truetune.model.writing.writer import WriteOptions, weights_of, write_model
from truetune.notices import notice
from truetune.runs.probe import CALIBRATION_TOKENS


class CompressedWriter(Writer):
    """Calibrates a model for `options.quantize`, unless it was trained under that scheme, and writes it."""

    def __init__(self, spec: ModelSpec, options: ExportOptions) -> None:
        super().__init__(spec, options)
        require_compressed_tensors()
        blank = skeleton(spec)
        self._coverage = coverage_of(blank, str(options.quantize))
        self._scheme = self._coverage.scheme
        self._check_experts(blank)
        self._device = choose_device(options.device, mps=False)
        self._is_trained_for = spec.qat == options.quantize
        self._calibrates = not self._is_trained_for and options.calibration_tokens != 0
        self._rows = self._choose_rows()

    def type_name(self, merged: Merged) -> str:
        return self._scheme.name

    def details(self) -> str:
        parts = []
        if self._scheme.group:
            parts = [f"groups of {self._scheme.group}"]
        if self._is_trained_for:
            parts.append("the very codes that were trained")
        elif self._calibrates:
            parts.append(f"calibrated on {self._rows}")
        else:
            parts.append("not calibrated")
        return ", ".join(parts)

    def remedy(self) -> str:
        if self._is_trained_for:
            return "Leave `dtype` out, and what the scheme does not round stays as it was trained."
        ways = []
        if not self._calibrates:
            ways.append("calibrate it, on the run's rows or on `calibration_data`")
        if self._scheme.name != "fp8":
            ways.append("use `quantize=fp8`, which rounds less")
        return f"To keep more, {'; or '.join(ways) or 'leave `quantize` out'}."

    def write(self, merged: Merged, folder: Path) -> PreTrainedModel:
        dtype = self._dtype_of_the_rest(merged)
        packer = Packer(merged.model, self._coverage, Layout(merged.model, merged.base.tensors), dtype)
        self._say_left_out(merged.model, packer)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            try:
                quantized = self._quantize(merged, packer.names, Path(scratch))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                text = f"One block of the model and its statistics do not fit on {self._device}. The run is unchanged."
                raise RunError(text, remedy="Choose another `device`, or set `calibration_tokens=0`.") from None
            values = {
                name: LazyTensor(each.codes.shape, torch.float32, partial(_values, self._scheme, each))
                for name, each in quantized.items()
            }
            options = WriteOptions(
                changed=merged.changed | values.keys(),
                dtype=dtype,
                cast_unchanged=True,
                packing=packer.packing(quantized, merged.base.tensors),
            )
            model = merged.with_weights(weights_of(merged.model) | values).model
            written = write_model(folder, model, merged.spec, options)
        assert written is not None and options.packing is not None
        say_files_left_out(merged.spec)
        loaded = written.model()
        stored.round_inputs_as_stored(loaded, options.packing.config, written.tensors)
        return loaded

    def _check_experts(self, model: PreTrainedModel) -> None:
        """transformers cannot load plain experts from a quantised model's files, nor those of every scheme."""
        name = self._scheme.name
        if any(map(is_experts, model.modules())) and not self._scheme.packs_experts:
            text = f"transformers cannot load a mixture's experts in {name}."
            raise InputError(text, remedy="Use `quantize=w4a16` or `quantize=fp8`.")
        for unfit in self._coverage.unfit:
            if is_experts(model.get_submodule(unfit.rpartition(".")[0])):
                raise InputError(f"The width of {unfit} does not suit {name}.", remedy="Use `quantize=fp8`.")

    def _choose_rows(self) -> Calibration | None:
        """nvfp4 needs to see some activations, even where its weights are not calibrated."""
        needs_activations = isinstance(self._scheme, Float4)
        options = self.options
        if self._is_trained_for and not needs_activations:
            given = [name for name in ("calibration_data", "calibration_tokens") if getattr(options, name) is not None]
            if given:
                text = f"{given[0]} has no effect: the run was trained with qat, so its codes are exported as they are."
                notice("setting_ignored", text, settings=given)
            return None
        if needs_activations and options.calibration_tokens == 0:
            options = replace(options, calibration_tokens=DEFAULT_TOKENS)
        rows = calibration_rows(
            self.spec, options, DEFAULT_TOKENS if self._device.type == "cpu" else CALIBRATION_TOKENS
        )
        if rows is not None:
            return rows
        self._calibrates = False
        if not needs_activations:
            return None
        probe = find_probe(self.spec)
        return Calibration([path.tokens for path, _ in probe.signed_paths()], probe.kind)

    def _dtype_of_the_rest(self, merged: Merged) -> torch.dtype:
        """Servers' kernels take 16 bits. After `qat`, though, no trained weight is rounded unless that is asked for."""
        if self.options.dtype:
            return DTYPES[self.options.dtype]
        own = DTYPES[merged.default_dtype()]
        if own != torch.float32 or self._is_trained_for:
            return own
        if merged.stored_dtype == torch.float16:
            return torch.float16
        return torch.bfloat16

    def _say_left_out(self, model: PreTrainedModel, packer: Packer) -> None:
        if not packer.names:
            raise InputError(f"The files of {self.spec.base} hold no layer in a way that {self._scheme.name} can take.")
        if not packer.left_out:
            return
        weights = weights_of(model)
        sizes = [weights.get(name, weights.get(f"{name}.weight", torch.empty(0))).numel() for name in packer.left_out]
        share = sum(sizes) / sum(weight.numel() for weight in model.parameters())
        notice(
            "layers_unquantized",
            f"{share:.0%} of the weights, such as {packer.left_out[0]}, are not quantised: their widths, or the way "
            "that they are stored, do not suit the format.",
        )

    def _quantize(self, merged: Merged, names: list[str], scratch: Path) -> dict[str, Quantized]:
        """Return the weights by name, with their codes and scales in files."""
        by_block: dict[str, list[str]] = defaultdict(list)
        for name in names:
            place = in_block(name)
            assert place is not None
            by_block[name.removesuffix(f".{place.path}")].append(place.path)
        if self._calibrates:
            console.say(f"Calibrating on {self._rows}, on {self._device}")
        found: dict[str, Quantized] = {}
        with console.progress("Quantising blocks", len(by_block)) as advance:
            for number, (prefix, block, calls) in enumerate(self._blocks(merged, list(by_block))):
                quantized = quantize_block(self._scheme, block, by_block[prefix], calls, self._calibrates)
                on_disk = _put_aside(scratch / f"{number}.safetensors", quantized)
                found |= {f"{prefix}.{name}": each for name, each in on_disk.items()}
                del block, calls, quantized  # before the next block is read
                advance()
        return found

    def _blocks(self, merged: Merged, names: list[str]) -> Iterator[tuple[str, nn.Module, list[Call]]]:
        """Yield each block once, in memory. One that the rows do not reach has no calls."""
        model = merged.with_weights(weights_of(merged.model)).model
        remaining = dict.fromkeys(names)
        if self._rows is not None:
            with closing(walk(model, names, self._rows.sequences, self._device)) as steps:
                for step in steps:
                    del remaining[step[0]]
                    yield step
                    del step
        for name in remaining:
            yield name, copy.deepcopy(merged.model.get_submodule(name)).to(self._device), []


def _put_aside(file: Path, quantized: dict[str, Quantized]) -> dict[str, Quantized]:
    """Write a block's codes and scales, and return them as tensors that are read when they are needed."""
    tensors = {f"{name}.codes": each.codes for name, each in quantized.items()}
    tensors |= {f"{name}.scales": each.scales for name, each in quantized.items()}
    write_tensors(file, tensors, take_checksums=False)
    lazy = open_tensors([file])
    return {
        name: replace(each, codes=lazy[f"{name}.codes"], scales=lazy[f"{name}.scales"])
        for name, each in quantized.items()
    }


def _values(scheme: Scheme, weight: Quantized) -> Tensor:
    return scheme.values(value_of(weight.codes), value_of(weight.scales))
