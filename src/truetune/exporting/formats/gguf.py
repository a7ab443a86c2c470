"""GGUF, for llama.cpp and Ollama: a whole model, or an adapter alone."""

from truetune.exporting.options import Format

WITHOUT_LLAMA_CPP = ("f16", "bf16", "f32", "q8_0")
_BY_LLAMA_CPP = (
    *("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0"),
    *("q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "iq3_xs", "iq3_xxs"),
    *("q2_k", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs"),
)
_SPELLINGS = {"fp16": "f16", "float16": "f16", "bfloat16": "bf16", "fp32": "f32", "float32": "f32"}

GGUF = Format(
    name="gguf",
    writer="truetune.exporting.gguf_file.writer:GgufWriter",
    extra=("gguf", "gguf"),
    dtypes=(*WITHOUT_LLAMA_CPP, *_BY_LLAMA_CPP),
    default_dtype="f16",
    spellings=_SPELLINGS | {"q5_k": "q5_k_m", "q4_k": "q4_k_m", "q3_k": "q3_k_m"},
    takes=("converter", "llama_cpp", "calibration_data", "calibration_tokens"),
)
GGUF_ADAPTER = Format(
    name="gguf_adapter",
    writer="truetune.exporting.gguf_file.adapter:GgufAdapterWriter",
    extra=("gguf", "gguf"),
    dtypes=("f16", "bf16", "f32"),
    default_dtype="f16",
    spellings=_SPELLINGS,
)
