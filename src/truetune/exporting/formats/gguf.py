"""GGUF, for llama.cpp and Ollama: a whole model, or an adapter alone."""

from typing import TYPE_CHECKING

from truetune.exporting.gguf_file import WITHOUT_LLAMA_CPP
from truetune.exporting.writer import ExportOptions, Format, Offer, Writer

if TYPE_CHECKING:
    from truetune.model.spec import ModelSpec

_BY_LLAMA_CPP = (
    *("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0"),
    *("q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "iq3_xs", "iq3_xxs"),
    *("q2_k", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs"),
)
_SPELLINGS = {"fp16": "f16", "float16": "f16", "bfloat16": "bf16", "fp32": "f32", "float32": "f32"}


def _model_writer(spec: "ModelSpec", options: ExportOptions) -> Writer:
    from truetune.exporting.gguf_file.writer import GgufWriter

    return GgufWriter(spec, options)


def _adapter_writer(spec: "ModelSpec", options: ExportOptions) -> Writer:
    from truetune.exporting.gguf_file.adapter import GgufAdapterWriter

    return GgufAdapterWriter(spec, options)


GGUF = Format(
    name="gguf",
    summary="GGUF, for Ollama, LM Studio or llama.cpp",
    writer=_model_writer,
    extra=("gguf", "gguf"),
    dtypes=(*WITHOUT_LLAMA_CPP, *_BY_LLAMA_CPP),
    default_dtype="f16",
    spellings=_SPELLINGS | {"q5_k": "q5_k_m", "q4_k": "q4_k_m", "q3_k": "q3_k_m"},
    takes=("converter", "llama_cpp", "calibration_data", "calibration_tokens"),
    offers=(
        Offer("GGUF, for Ollama, LM Studio or llama.cpp", "f16"),
        Offer("GGUF at half the size (8 bits)", "q8_0"),
        Offer("GGUF in 6 bits (q6_k)", "q6_k"),
        Offer("GGUF in 5 bits (q5_k_m)", "q5_k_m"),
        Offer("GGUF in 4 bits (q4_k_m), the usual small one", "q4_k_m"),
        Offer("GGUF in 3 bits (q3_k_m)", "q3_k_m"),
    ),
)
GGUF_ADAPTER = Format(
    name="gguf_adapter",
    summary="GGUF of the adapter alone",
    writer=_adapter_writer,
    extra=("gguf", "gguf"),
    dtypes=("f16", "bf16", "f32"),
    default_dtype="f16",
    spellings=_SPELLINGS,
    needs_adapter=True,
)
