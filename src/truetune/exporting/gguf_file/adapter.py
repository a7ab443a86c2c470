"""A LoRA adapter alone as GGUF, which llama.cpp puts on its base as it runs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from truetune.errors import InputError
from truetune.exporting.gguf_file.architecture import describe_architecture
from truetune.exporting.gguf_file.chat import ChatFiles
from truetune.exporting.gguf_file.tensors import Entry
from truetune.exporting.gguf_file.weights import FileTensor, Weights, matrix_type, read_tensor, tensors_in, write_file
from truetune.exporting.merge import Merged, merge, open_unmerged
from truetune.exporting.writer import ExportOptions, Prompter, Writer
from truetune.model.lora.saved import Factors, read_adapter
from truetune.model.spec import ModelSpec
from truetune.model.weights.checksums import write_checksums
from truetune.model.weights.lazy import value_of
from truetune.notices import notice

_BASE_FILE = "base.gguf"
_TEMPLATE_FILE = "chat_template.jinja"
# llama.cpp loads an adapter's matrices for these, and then does not use them, or takes them for the embedding's.
_NOT_ADAPTED = ("token_embd.", "position_embd.", "per_layer_token_embd.", "per_layer_model_proj.")


class GgufAdapterWriter(Writer):
    """Writes the LoRA matrices, and the trained template beside them, since the base's file has the base's."""

    merges = False

    def __init__(self, spec: ModelSpec, options: ExportOptions) -> None:
        super().__init__(spec, options)
        if not spec.adapter:
            raise InputError(f"{spec.name} is a whole model, and no adapter.", remedy="Use `format=gguf`.")
        if options.dequantize:
            raise InputError("dequantize has no effect on an adapter alone.", remedy="Use `format=gguf`.")
        self._chat = ChatFiles(spec)
        self._architecture = describe_architecture(spec.config)

    def write(self, merged: Merged, folder: Path) -> PreTrainedModel:
        """Write the files. Returns the base's stored weights, with the adapter as its file holds it."""
        dtype = self.type_name(merged)
        file = folder / f"adapter-{dtype}.gguf"
        base = merge(open_unmerged(replace(self.spec, adapter=None, quantization=None, qat=None)))
        weights = Weights(base.model, self._architecture)
        adapted = list(self._adapted(base, weights))
        # llama.cpp scales each product by alpha over that matrix's rank, where peft has a scale for each.
        alpha = float(max(factors.a.shape[1] for _, factors in adapted))
        tensors = []
        for entry, factors in adapted:
            for suffix, values in zip(("lora_a", "lora_b"), _matrices(entry, factors, alpha), strict=True):
                kind = matrix_type(values.shape, dtype)
                tensors.append(FileTensor(f"{entry.name}.{suffix}", values.shape, kind, values.contiguous))
        metadata = {"type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}
        write_file(file, self._architecture.name, metadata, tensors)
        self._write_chat_files(file)
        write_checksums(folder)
        stored = tensors_in(file)

        def with_adapter(entry: Entry) -> Tensor:
            a = read_tensor(file, stored[f"{entry.name}.lora_a"])
            b = read_tensor(file, stored[f"{entry.name}.lora_b"])
            return entry.stored(value_of(entry.weight)) + b @ a * (alpha / a.shape[-2])

        return base.with_weights(weights.replaced([entry for entry, _ in adapted], with_adapter)).model

    def prompter(self, folder: Path) -> Prompter:
        return self._chat.prompt

    def remedy(self) -> str:
        if self.spec.quantization or self.spec.qat:
            return "It was trained on a quantised base. `format=gguf` can merge it into those very values."
        return super().remedy()

    def _adapted(self, base: Merged, weights: Weights) -> Iterator[tuple[Entry, Factors]]:
        """Yield the tensors that the adapter acts on. Refuse one that is more than products of two matrices."""
        try:
            with torch.random.fork_rng([]):  # peft draws initial values as it loads
                learned = read_adapter(base.base.model(), replace(self.spec, quantization=None, qat=None))
        except InputError:  # it has been loaded before, on a base that had room for its tokens
            raise _cannot_stand_alone("it is not plain LoRA, or it adds tokens") from None
        if learned.whole or learned.rows:
            raise _cannot_stand_alone(f"it has weights of its own for {min([*learned.whole, *learned.rows])}")
        by_name = base.model.state_dict(keep_vars=True)
        left_out = []
        for name, factors in learned.factors.items():
            if factors.magnitude is not None:
                raise _cannot_stand_alone("it is DoRA")
            weight = by_name.get(f"{name}.weight", by_name.get(name))
            entries = [entry for entry in weights.entries if entry.weight is weight]
            if any(entry.name.startswith(_NOT_ADAPTED) for entry in entries):
                raise _cannot_stand_alone(f"it adapts {name}")
            if not entries:
                left_out.append(name)
            yield from ((entry, factors) for entry in entries)
        if len(left_out) == len(learned.factors):
            raise _cannot_stand_alone("it adapts nothing of the text model")
        if left_out:
            text = f"The file has the text model's part of the adapter only, and not {len(left_out)} other layers."
            notice("gguf_differs", text)

    def _write_chat_files(self, file: Path) -> None:
        command = f"llama-server -m {_BASE_FILE} --lora {file.name}"
        if self._chat.is_chat:
            file.with_name(_TEMPLATE_FILE).write_text(self._chat.tokenizer.get_chat_template(), encoding="utf-8")
            command += f" --chat-template-file {_TEMPLATE_FILE}"
        self._chat.write_modelfile(file.parent, self._architecture.name, _BASE_FILE, adapter=file.name)
        notice("needs_base", f"Put a GGUF of {self.spec.base} beside the adapter as {_BASE_FILE}, and run: {command}")


def _matrices(entry: Entry, factors: Factors, alpha: float) -> tuple[Tensor, Tensor]:
    """Return A and B, whose product is the change of the file's tensor, times their rank over `alpha`."""
    a = factors.a.float()
    b = factors.b.float().permute(2, 0, 1) * (entry.scale * a.shape[1] / alpha)
    if entry.half is not None:
        b = b.chunk(2, dim=1)[entry.half]
    if entry.rows is not None:
        b = b[:, entry.rows]
    if entry.columns is not None:
        a = a[:, :, entry.columns]
    if len(entry.shape) == 3:
        return a, b
    return a[0], b[0]


def _cannot_stand_alone(reason: str) -> InputError:
    return InputError(
        f"llama.cpp cannot load this adapter by itself: {reason}.", remedy="Merge it, with `format=gguf`."
    )
