"""GGUF for llama.cpp, with an Ollama Modelfile beside it."""

from pathlib import Path

import gguf
from transformers import PreTrainedModel

from truetune.errors import InputError
from truetune.exporting.gguf_file import converter as llama_cpp
from truetune.exporting.gguf_file.architecture import describe_architecture
from truetune.exporting.gguf_file.ollama import modelfile
from truetune.exporting.gguf_file.vocabulary import adds_bos, describe_stop_tokens, describe_vocabulary
from truetune.exporting.gguf_file.weights import Weights
from truetune.exporting.merge import Merged
from truetune.exporting.options import ExportOptions
from truetune.exporting.writer import Prompter, Writer
from truetune.model.spec import ModelSpec
from truetune.model.weights.checksums import write_checksums
from truetune.notices import notice

_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_SPELLED_OUT = {  # keys that not every supported version of the gguf package has a method for
    "sliding_window_pattern": ("attention.sliding_window_pattern", gguf.GGUFValueType.UINT32),
    "rope_freq_base_swa": ("rope.freq_base_swa", gguf.GGUFValueType.FLOAT32),
}


class GgufWriter(Writer):
    """Writes a model as GGUF: by itself where it can, and else, or where one is named, with llama.cpp's converter.

    Making one refuses a model that neither can write, before its weights are read.
    """

    def __init__(self, spec: ModelSpec, options: ExportOptions) -> None:
        super().__init__(spec, options)
        converter = options.converter
        if not spec.head.predicts_tokens:
            raise InputError(
                "This is a reward model, which gives scores and not text, so it has no GGUF.",
                remedy="Use `format=merged`.",
            )
        self._tokenizer = spec.tokenizer_to_save()
        self._is_chat = spec.prompting.is_chat and bool(self._tokenizer.chat_template)
        self._stops = list(spec.prompting.stop_token_ids)
        self._script = llama_cpp.named_script(converter) if converter else self._script_if_needed()

    def write(self, merged: Merged, folder: Path) -> PreTrainedModel:
        """Write the file and its Modelfile. Returns the model as the file holds it."""
        dtype = self.type_name(merged)
        file = folder / f"model-{dtype}.gguf"
        if self._script:
            llama_cpp.convert(self._script, merged, file, dtype)
            converted = llama_cpp.read_back(file, merged, self._tokenizer, dtype)
            weights = converted.weights
            bos_is_added = converted.adds_bos
        else:
            weights = self._write_file(merged.model, file, dtype).read(file)
            bos_is_added = adds_bos(self._tokenizer, self._is_chat)
        system_prompt = self.spec.prompting.system_prompt
        text = modelfile(file.name, self._tokenizer, self._stops, self._is_chat, bos_is_added, system_prompt)
        (folder / "Modelfile").write_text(text, encoding="utf-8")
        write_checksums(folder)
        return merged.with_weights(weights).model

    def prompter(self, folder: Path) -> Prompter:
        tokenizer = self._tokenizer
        return lambda chat: list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))

    def _script_if_needed(self) -> Path | None:
        try:
            describe_architecture(self.spec.config)
            describe_vocabulary(self._tokenizer, self.spec.vocabulary, self._is_chat)
        except InputError as refusal:
            script = llama_cpp.script_on_path()
            if script is None:
                remedy = "llama.cpp's own converter may know it: clone llama.cpp, and name its folder in `converter`."
                raise InputError(str(refusal), remedy=remedy) from None
            notice("converter_used", f"{refusal} So llama.cpp's converter is used, which was found on PATH: {script}")
            return script
        return None

    def _write_file(self, model: PreTrainedModel, file: Path, dtype: str) -> Weights:
        architecture = describe_architecture(model.config)
        vocabulary = describe_vocabulary(self._tokenizer, model.get_input_embeddings().num_embeddings, self._is_chat)
        for caveat in [*architecture.caveats, *vocabulary.caveats]:
            notice("gguf_differs", caveat)
        stops = describe_stop_tokens(self._tokenizer, self._stops)
        weights = Weights(model, architecture, dtype)
        writer = gguf.GGUFWriter(file, architecture.name)
        try:
            writer.add_file_type(_FILE_TYPES[dtype])
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            for key, value in (architecture.values | vocabulary.values | stops).items():
                if key in _SPELLED_OUT:
                    name, kind = _SPELLED_OUT[key]
                    writer.add_key_value(f"{architecture.name}.{name}", value, kind)
                else:
                    getattr(writer, f"add_{key}")(value)
            weights.describe(writer)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            weights.write(writer)
        finally:
            writer.close()
        return weights
