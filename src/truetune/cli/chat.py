"""truetune chat: talk to a run or a model in the terminal."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from truetune import console
from truetune.cli.options import Parser
from truetune.config.paths import refuse_other_urls
from truetune.errors import InputError
from truetune.notices import notice

if TYPE_CHECKING:
    from truetune.chat import Chat


def main(arguments: list[str]) -> int:
    options = _parser().parse(arguments)
    refuse_other_urls(model=options.model)
    from transformers import set_seed

    from truetune.chat import Chat
    from truetune.inference.sampling import chat_sampling

    sampling = {name: getattr(options, name) for name in ("max_new_tokens", "temperature", "top_p")}
    chat_sampling(**sampling)
    chat = Chat(
        options.model, device=options.device, precision=options.precision, trust_remote_code=options.trust_remote_code
    )
    if not chat.has_template:
        if options.system:
            raise InputError(f"{options.model} is not a chat model, so it takes no --system.")
        notice("not_a_chat_model", "This is not a chat model, so it continues each message as plain text.")
    if options.seed is not None:
        set_seed(options.seed % 2**32)
    if options.system is not None:
        chat.system_prompt = None
    opening = []
    if options.system:
        opening = [{"role": "system", "content": options.system}]
    if options.prompt is None:
        _converse(chat, opening, sampling, options.image)
    else:
        _answer(chat, [*opening, _question(options.prompt, options.image)], sampling)
    return 0


def _parser() -> Parser:
    parser = Parser("chat", "Talk to a run or a model, with its trained template and stop tokens.")
    parser.add_argument("model", metavar="RUN_DIR_OR_MODEL", help="a finished run, a model's folder or a Hub id")
    parser.option("prompt", "answer this once, and exit", metavar="TEXT")
    parser.option(
        "image", "a picture for the first message; can be repeated", action="append", default=[], metavar="FILE"
    )
    parser.option("system", "a system message, or '' for none (default: the run's system_prompt)", metavar="TEXT")
    parser.option("max_new_tokens", "the longest answer (default: 512)", type=int, default=512, metavar="N")
    parser.option("temperature", "0 (the default) takes the most likely token", type=float, default=0.0, metavar="T")
    parser.option("top_p", "sample among the likeliest tokens up to this share", type=float, default=1.0, metavar="P")
    parser.option("seed", "makes sampling repeatable", type=int, metavar="N")
    parser.option("device", "cpu, cuda, cuda:N or mps (default: a GPU, else the CPU)")
    parser.option("precision", "default: bf16 on a GPU that has it, else fp32", choices=("fp32", "bf16", "fp16"))
    parser.switch("trust_remote_code", "run code that comes with the model")
    return parser


def _question(text: str, images: list[str]) -> dict[str, Any]:
    parts = [{"type": "image", "image": os.path.expanduser(image)} for image in images]  # noqa: PTH111
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def _converse(chat: "Chat", opening: list[dict[str, str]], sampling: dict[str, Any], images: list[str]) -> None:
    """Answer each line of input. At a terminal, an error or Ctrl-C ends only that exchange."""
    history = opening
    for line in _lines():
        if line in ("/exit", "/quit"):
            break
        if line == "/clear":
            history = opening
            images = []
            console.say("The conversation is forgotten.")
        elif line.startswith("/image "):
            images = [*images, line.removeprefix("/image ").strip()]
        elif line.strip():
            asked = [*history, _question(line, images)]
            images = []
            try:
                history = [*asked, {"role": "assistant", "content": _answer(chat, asked, sampling)}]
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                console.say(f"error: {error}")
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                console.say("Stopped. That exchange is forgotten.")


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and history)
    console.say("/image FILE adds a picture, /clear starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> " if sys.stdout.isatty() else "")


def _answer(chat: "Chat", messages: list[dict[str, str]], sampling: dict[str, Any]) -> str:
    """Print an answer as it comes. Notices wait for the end of its line."""
    pieces: list[str] = []
    warnings: list[str] = []
    try:
        with closing(chat.stream(messages, notify=warnings.append, **sampling)) as stream:
            for piece in stream:
                pieces.append(piece)
                print(console.printable(piece), end="", flush=True)
    except BaseException:
        if pieces:
            print(flush=True)
        raise
    print(flush=True)
    for text in warnings:
        notice("chat_answer", text)
    return "".join(pieces)
