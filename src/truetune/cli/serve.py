"""truetune serve: an OpenAI-compatible endpoint."""

import os
from contextlib import suppress

from truetune import console
from truetune.cli.options import Parser
from truetune.config.paths import refuse_other_urls
from truetune.errors import InputError, require
from truetune.listening import url_of


def main(arguments: list[str]) -> int:
    options = _parser().parse(arguments)
    refuse_other_urls(model=options.model)
    for name in ("max_completion_length", "max_num_seqs"):
        value = getattr(options, name)
        if value is not None and value < 1:
            raise InputError(f"{name} must be at least 1; got {value}.")
    for module in ("starlette", "uvicorn"):
        require(module, "serve", "truetune serve")
    from truetune.inference.serving.server import KEY_VARIABLE, Server, listen

    key = os.environ.get(KEY_VARIABLE) or None
    with listen(options.host, options.port, key) as listener, suppress(KeyboardInterrupt):
        from truetune.chat import Chat

        chat = Chat(
            options.model,
            device=options.device,
            precision=options.precision,
            trust_remote_code=options.trust_remote_code,
        )
        name = options.served_model_name or options.model
        server = Server(chat, name, key, options.max_completion_length, options.max_num_seqs)
        console.result(f"Serving {name} at {url_of(options.host, listener)}/v1")
        server.run(listener)
    return 0


def _parser() -> Parser:
    parser = Parser("serve", "An OpenAI-compatible endpoint for a run or a model. Ctrl-C ends it.")
    number = {"type": int, "metavar": "N"}
    parser.add_argument("model", metavar="RUN_DIR_OR_MODEL", help="a finished run, a model's folder or a Hub id")
    parser.option("host", "the address to listen on; any but loopback needs TRUETUNE_API_KEY", default="127.0.0.1")
    parser.option("port", "default: 8000; 0 takes a free one", default=8000, **number)
    parser.option("served_model_name", "the model's name in answers (default: as given)", metavar="NAME")
    parser.option("max_completion_length", "for a chat that names no limit (default: 2048)", default=2048, **number)
    parser.option("max_num_seqs", "completions written at once (default: 256 on a GPU, else 64)", **number)
    parser.option("device", "cpu, cuda, cuda:N or mps (default: a GPU, else the CPU)")
    parser.option("precision", "default: bf16 on a GPU that has it, else fp32", choices=("fp32", "bf16", "fp16"))
    parser.switch("trust_remote_code", "run code that comes with the model")
    return parser
