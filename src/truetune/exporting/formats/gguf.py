"""GGUF, for llama.cpp and Ollama."""

from truetune.exporting.options import Format

GGUF = Format(
    name="gguf",
    writer="truetune.exporting.gguf_file:GgufWriter",
    extra=("gguf", "gguf"),
    dtypes=("f16", "q8_0"),
    default_dtype="f16",
    spellings={"fp16": "f16", "float16": "f16"},
    takes=("converter",),
)
