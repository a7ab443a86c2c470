"""A whole model as one GGUF file."""

import tempfile
from dataclasses import replace
from pathlib import Path

import gguf
from torch import Tensor
from transformers import PreTrainedModel

from truetune.errors import InputError
from truetune.exporting.gguf_file import WITHOUT_LLAMA_CPP, converter
from truetune.exporting.gguf_file.architecture import describe_architecture
from truetune.exporting.gguf_file.chat import ChatFiles
from truetune.exporting.gguf_file.quantizer import Quantizer
from truetune.exporting.gguf_file.vocabulary import Vocabulary, describe_stop_tokens, describe_vocabulary
from truetune.exporting.gguf_file.weights import Weights, tensors_in, write_file
from truetune.exporting.merge import Merged
from truetune.exporting.rows import calibration_rows
from truetune.exporting.writer import ExportOptions, Prompter, Writer
from truetune.model.spec import ModelSpec
from truetune.model.weights.checksums import write_checksums
from truetune.notices import notice

_FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}
_WIDER = {"2": "q4_k_m", "3": "q4_k_m", "4": "q6_k", "5": "q8_0", "6": "q8_0"}  # by a type's bits


class GgufWriter(Writer):
    """Writes a model as GGUF: by itself where it can, and else, or where one is named, with llama.cpp's converter.

    A type below 8 bits is made of a 16-bit file, by llama.cpp's quantiser.
    """

    def __init__(self, spec: ModelSpec, options: ExportOptions) -> None:
        super().__init__(spec, options)
        self._chat = ChatFiles(spec)
        self._script = converter.named_script(options.converter) if options.converter else self._script_if_needed()
        self._quantizer = None
        if options.dtype not in WITHOUT_LLAMA_CPP:
            self._quantizer = Quantizer(spec, options, calibration_rows(spec, options))
            return
        for name in ("llama_cpp", "calibration_data", "calibration_tokens"):
            if getattr(options, name) is not None:
                notice("setting_ignored", f"{name} has no effect on a GGUF of type {options.dtype}.", settings=[name])

    def write(self, merged: Merged, folder: Path) -> PreTrainedModel:
        """Write the file and its Modelfile. Returns the model as the file holds it."""
        dtype = self.type_name(merged)
        file = folder / f"model-{dtype}.gguf"
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            first = Path(scratch) / "wide.gguf" if self._quantizer else file
            first_dtype = "f16" if self._quantizer else dtype
            if self._script:
                weights = self._convert(self._script, merged, first, first_dtype, file)
            else:
                weights = self._write_own(merged.model, first, first_dtype, file)
        write_checksums(folder)
        return merged.with_weights(weights).model

    def details(self) -> str:
        return f"by llama.cpp, {self._quantizer}" if self._quantizer else ""

    def prompter(self, folder: Path) -> Prompter:
        return self._chat.prompt

    def remedy(self) -> str:
        wider = None
        if self._quantizer:
            wider = _WIDER.get(str(self.options.dtype).lstrip("iq")[0])
        if wider:
            return f"A wider type keeps more: try `dtype={wider}`."
        return super().remedy()

    def _write_own(self, model: PreTrainedModel, first: Path, dtype: str, file: Path) -> dict[str, Tensor]:
        architecture = describe_architecture(model.config)
        vocabulary = self._vocabulary(architecture.name, model.get_input_embeddings().num_embeddings)
        for caveat in [*architecture.caveats, *vocabulary.caveats]:
            notice("gguf_differs", caveat)
        metadata = {"file_type": _FILE_TYPES[dtype], "quantization_version": gguf.GGML_QUANT_VERSION}
        stops = describe_stop_tokens(self._chat.tokenizer, self._chat.stop_token_ids)
        weights = Weights(model, architecture)
        tensors = weights.to_write(dtype)
        write_file(first, architecture.name, metadata | architecture.values | vocabulary.values | stops, tensors)
        self._quantize(first, file)
        self._chat.write_modelfile(file.parent, architecture.name, file.name)
        return weights.read(file)

    def _convert(self, script: Path, merged: Merged, first: Path, dtype: str, file: Path) -> dict[str, Tensor]:
        converter.convert(script, replace(merged, spec=self._chat.spec), first, dtype)
        converted = converter.check(first, merged, self._chat.tokenizer, dtype)
        self._quantize(first, file)
        self._chat.write_modelfile(file.parent, converted.architecture, file.name, bos_is_added=converted.adds_bos)
        return converted.weights_in(file)

    def _quantize(self, first: Path, file: Path) -> None:
        if self._quantizer:
            self._quantizer.run(first, file)
            self._quantizer.say_if_wider(list(tensors_in(file).values()))

    def _vocabulary(self, architecture: str, rows: int) -> Vocabulary:
        return describe_vocabulary(self._chat.tokenizer, rows, self._chat.is_chat, architecture, self._chat.marks)

    def _script_if_needed(self) -> Path | None:
        try:
            self._vocabulary(describe_architecture(self.spec.config).name, self.spec.vocabulary)
        except InputError as refusal:
            script = converter.script_on_path()
            if script is None:
                remedy = "llama.cpp's own converter may know it: clone llama.cpp, and name its folder in `converter`."
                raise InputError(str(refusal), remedy=remedy) from None
            notice("converter_used", f"{refusal} So llama.cpp's converter is used, which was found on PATH: {script}")
            return script
        return None
