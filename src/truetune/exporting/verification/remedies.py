"""What to do about each difference, in the terms of the engine that shows it."""

from truetune.exporting.verification.served import LLAMA_CPP, OLLAMA, UNKNOWN, VLLM

_OWN_TEMPLATE = {
    LLAMA_CPP: "Serve the run's export with --jinja and no --chat-template. With an adapter alone, pass its "
    "chat_template.jinja as --chat-template-file.",
    OLLAMA: "Create the model from the export's own Modelfile, with its TEMPLATE and SYSTEM as they are.",
    VLLM: "Serve the run's export with no --chat-template or --tokenizer. With an adapter, pass the run's "
    "chat_template.jinja as --chat-template.",
    UNKNOWN: "Serve the run or its export, with the tokenizer and the chat template that were saved with it.",
}
_REMEDIES = {
    "doubled_bos": {
        OLLAMA: "Ollama adds BOS by itself. Take it out of TEMPLATE, or use the export's own Modelfile.",
        UNKNOWN: "Both the chat template and the tokenizer add one. Use the template that was saved with the run.",
    },
    "other_template": _OWN_TEMPLATE,
    "system_prompt_lost": {
        engine: f"{remedy} Or send the system prompt with each chat." for engine, remedy in _OWN_TEMPLATE.items()
    },
    "other_tokens": {
        UNKNOWN: "The endpoint has another tokenizer. Serve the run's own export, and read that export's notices."
    },
    "prompt_cut": {
        OLLAMA: "Ollama cuts a prompt to its context. Raise it, with PARAMETER num_ctx or OLLAMA_CONTEXT_LENGTH.",
        UNKNOWN: "The endpoint cuts prompts. Raise its context length.",
    },
    "request_refused": {UNKNOWN: "The server's own log may say more."},
    "stop_token_missing": {
        LLAMA_CPP: "Serve the run's own GGUF, or pass --override-kv tokenizer.ggml.eot_token_id=int:ID with that id.",
        OLLAMA: "Add that token to the Modelfile as PARAMETER stop, as the export's own Modelfile has it.",
        UNKNOWN: "Serve the run's generation_config.json with the model, or add that id to its eos_token_id.",
    },
    "stops_early": {UNKNOWN: "Take away the endpoint's extra stop words or stop tokens."},
    "tools_differ": {
        LLAMA_CPP: _OWN_TEMPLATE[LLAMA_CPP],
        OLLAMA: "Use the export's own Modelfile. Even then Ollama drops the keys of a tool's schema that it does not "
        "know, such as default and format; llama.cpp's server keeps them.",
        VLLM: "Start vLLM with --enable-auto-tool-choice, and the --tool-call-parser for this model's family.",
        UNKNOWN: "Use the run's own chat template, and the engine's tool-call parser for this model's family.",
    },
    "reasoning_differs": {
        LLAMA_CPP: "Start llama-server with --jinja, and without --reasoning-format none.",
        OLLAMA: _OWN_TEMPLATE[OLLAMA],
        VLLM: "Start vLLM with the --reasoning-parser for this model's family, and with none if it does not reason.",
        UNKNOWN: "Use the engine's reasoning parser for this model's family, and none if it does not reason.",
    },
    "not_greedy": {
        LLAMA_CPP: "Start llama-server with --repeat-penalty 1, and no other penalty.",
        OLLAMA: "Add PARAMETER repeat_penalty 1 to the Modelfile, as the export's own has it.",
        UNKNOWN: "Turn off the endpoint's default penalties, such as repetition_penalty in generation_config.json.",
    },
    "base_model": {
        LLAMA_CPP: "Give -m the run's GGUF, or give --lora its adapter.",
        OLLAMA: "Point the Modelfile's FROM at the run's GGUF, or its ADAPTER at the adapter, and create it again.",
        VLLM: "Serve the run's export. With --lora-modules, ask for the adapter's name in `model`, not the base's.",
        UNKNOWN: "Serve the run or its export, and check that `model` names it.",
    },
    "other_scale": {
        LLAMA_CPP: "Load the adapter with --lora, not --lora-scaled. Or this is an earlier checkpoint: export again.",
        UNKNOWN: "Check that the adapter has the run's own lora_alpha and use_rslora, and is merged only once. Or this "
        "is another checkpoint, or 16 bits have rounded a small update away: export again.",
    },
    "other_weights": {
        UNKNOWN: "If the endpoint's weights are quantised, name their form with `quantize` or `dtype`. Otherwise they "
        "are another model's or another checkpoint's, or the adapter is on another base."
    },
}


def remedy_for(code: str, engine: str) -> str:
    """Return what to do about a difference of this kind."""
    return _REMEDIES[code].get(engine, _REMEDIES[code][UNKNOWN])
