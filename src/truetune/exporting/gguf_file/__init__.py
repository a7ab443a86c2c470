"""GGUF for llama.cpp, with an Ollama Modelfile beside it."""
