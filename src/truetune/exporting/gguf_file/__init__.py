"""GGUF for llama.cpp, with an Ollama Modelfile beside it."""

WITHOUT_LLAMA_CPP = ("f16", "bf16", "f32", "q8_0")  # the types that truetune writes by itself
