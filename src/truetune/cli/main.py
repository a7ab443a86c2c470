"""Picks the command, and turns errors into a message and an exit status."""

import argparse
import atexit
import difflib
import gc
import importlib
import io
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from truetune import console
from truetune.cli.options import HelpShown
from truetune.errors import FAILURE_FILE_VARIABLE, InputError, Interrupted, TruetuneError, notice_of
from truetune.notices import worded_as_flags
from truetune.process import hasten_start
from truetune.version import __version__

# A command is a line here, and a module beside this one with `main(arguments) -> int`.
COMMANDS = {
    "train": ("train", "train; the same command again resumes"),
    "inspect": ("inspect", "show what would be trained on; loads no weights"),
    "plan": ("plan", "memory, steps and tokens, before any weights are downloaded"),
    "eval": ("evaluate", "loss, perplexity or preference accuracy of --model on --data"),
    "compare": ("compare", "is a run better than its start, or one model than another, and what did it forget"),
    "sweep": ("sweep", "train many times with other settings, and name the best run"),
    "tokenize": ("tokenize", "text to a Megatron pair at --output_prefix"),
    "chat": ("chat", "talk to a run or a model; --prompt TEXT answers once"),
    "generate": ("generate", "answer every prompt of --data, into --output_file"),
    "serve": ("serve", "an OpenAI-compatible endpoint for a run or a model"),
    "export": ("export", "write a run as a plain model or as GGUF, or push it to the Hub"),
    "verify": ("verify", "check that an endpoint behaves as a run, and name what differs"),
    "convert": ("convert", "print another trainer's config as truetune's YAML"),
    "ui": ("ui", "the web page"),
    "cache": ("cache", "show what the cache holds; --clear removes tokenized data"),
    "doctor": ("doctor", "check this machine's devices and fast paths"),
}
_EXAMPLE = "truetune train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora_r 16"


def program() -> int:
    """Run `main` as a process of its own, which need not scan the libraries' million objects at start-up and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack some of the data's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    hasten_start()
    atexit.register(_hide_leak_report)  # first, so that it runs after the libraries' own
    status = main(sys.argv[1:])
    if status and {"RANK", "SLURM_PROCID"} & os.environ.keys():  # tearing down can wait for a peer that is gone
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()
    return status


def _hide_leak_report() -> None:
    """Triton's bindings would report the frozen objects as leaks, after the last of Python's exit handlers."""
    if "triton" in sys.modules and gc.get_freeze_count():
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


@worded_as_flags()
def main(arguments: Sequence[str]) -> int:
    try:
        status = _dispatch(list(arguments))
        sys.stdout.flush()
        return status
    except HelpShown:
        return 0
    except Interrupted as error:
        console.say(str(error))
        return error.exit_status
    except TruetuneError as error:
        _report(error)
        return error.exit_status
    except KeyboardInterrupt:
        console.say("Interrupted.")
        return 1
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if os.environ.get("TRUETUNE_DEBUG"):
            raise
        _report(error)
        console.say("Set TRUETUNE_DEBUG=1 to see the traceback.")
        return 1


def _report(error: Exception) -> None:
    record = notice_of(error)
    console.say(f"error: {record}")
    if FAILURE_FILE_VARIABLE in os.environ:
        with suppress(OSError):  # the disk may be what failed
            Path(os.environ[FAILURE_FILE_VARIABLE]).write_text(json.dumps(record.to_json()), encoding="utf-8")


def _dispatch(arguments: list[str]) -> int:
    if len(arguments) > 1 and arguments[0].startswith(("--local_rank=", "--local-rank=")):  # launchers put it first
        arguments = arguments[1:]
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help", "help", "--version"):
        console.result(f"truetune {__version__}" if name == "--version" else _overview())
        return 0
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        if nearest:
            hint = f"Did you mean {nearest[0]}?"
        else:
            hint = f"The commands are {', '.join(COMMANDS)}."
        raise InputError(f"Unknown command {name!r}. {hint}")
    return int(importlib.import_module(f"truetune.cli.{COMMANDS[name][0]}").main(rest))


def _overview() -> str:
    parser = argparse.ArgumentParser("truetune", "%(prog)s COMMAND [--help] ...", "Train causal language models.")
    commands = parser.add_argument_group("commands")
    for name, (_, purpose) in COMMANDS.items():
        commands.add_argument(name, help=purpose)
    return f"{parser.format_help()}\nFor example:\n  {_EXAMPLE}"
