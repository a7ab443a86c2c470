"""GGUF for llama.cpp, with an Ollama Modelfile beside it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf

from truetune import console
from truetune.errors import InputError, RunError
from truetune.exporting.drift import Drift
from truetune.exporting.gguf_file import converter as llama_cpp
from truetune.exporting.gguf_file.architecture import describe_architecture
from truetune.exporting.gguf_file.ollama import modelfile
from truetune.exporting.gguf_file.vocabulary import adds_bos, describe_stop_tokens, describe_vocabulary
from truetune.exporting.gguf_file.weights import Weights, rounded_like_gguf
from truetune.exporting.merge import Merged
from truetune.model.head_kinds import head_of
from truetune.model.stop_tokens import stop_token_ids

_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_SPELLED_OUT = {  # keys that not every supported version of the gguf package has a method for
    "sliding_window_pattern": ("attention.sliding_window_pattern", gguf.GGUFValueType.UINT32),
    "rope_freq_base_swa": ("rope.freq_base_swa", gguf.GGUFValueType.FLOAT32),
}


def choose_writer(
    config: Any, tokenizer: Any, converter: str | Path | None, chat: bool
) -> Callable[[Merged, Any, Path, str], Drift]:
    """llama.cpp's converter if it is installed, else our own writer. Refuses a model before its weights are read."""
    if not head_of(config).predicts_tokens:
        raise InputError(
            "This is a reward model, which gives scores and not text, so it has no GGUF. Use --format merged."
        )
    script = llama_cpp.find(converter)
    refusal = _refusal(config, tokenizer, chat)
    if refusal and not script:
        raise InputError(f"{refusal} llama.cpp's own converter may know it: clone llama.cpp, and pass --converter DIR.")

    def write(merged: Merged, tokenizer: Any, folder: Path, dtype: str) -> Drift:
        file = folder / f"model-{dtype}.gguf"
        stops = stop_token_ids(merged.model.generation_config)
        if written := script and _converted(script, merged, tokenizer, file, dtype, must=bool(refusal or converter)):
            weights = rounded_like_gguf(merged.model, dtype)
        else:
            weights = _write_file(merged.model, tokenizer, file, dtype, chat).read(file)
        bos_is_added = written["add_bos_token"] if written else adds_bos(tokenizer, chat)
        text = modelfile(file.name, tokenizer, stops, chat, bos_is_added)
        (folder / "Modelfile").write_text(text, encoding="utf-8")
        return merged.drift(merged.base.model(weights, merged.model.config))

    return write


def _refusal(config: Any, tokenizer: Any, chat: bool) -> str | None:
    try:
        describe_architecture(config)
        describe_vocabulary(tokenizer, max(len(tokenizer), config.get_text_config().vocab_size), chat)
    except InputError as error:
        return str(error)
    return None


def _converted(script: Path, merged: Merged, tokenizer: Any, file: Path, dtype: str, must: bool) -> dict[str, Any]:
    """The tokenizer's values in the converter's file. Empty if our own writer is to take over."""
    try:
        llama_cpp.convert(script, merged, tokenizer, file, dtype)
    except RunError as error:
        if must:
            raise
        console.notice(f"{error} Using the built-in GGUF writer.")
        return {}
    written = llama_cpp.read_tokenizer(file)
    if fault := llama_cpp.fault(written, tokenizer):
        console.notice(f"{fault} {'Some text gets other tokens.' if must else 'Using the built-in GGUF writer.'}")
    return written if must or not fault else {}


def _write_file(model: Any, tokenizer: Any, file: Path, dtype: str, chat: bool) -> Weights:
    architecture = describe_architecture(model.config)
    vocabulary = describe_vocabulary(tokenizer, model.get_input_embeddings().num_embeddings, chat)
    for caveat in [*architecture.caveats, *vocabulary.caveats]:
        console.notice(caveat)
    stops = describe_stop_tokens(tokenizer, stop_token_ids(model.generation_config))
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
