"""The flags that the speed benchmarks share."""

import argparse
import json
from pathlib import Path
from typing import Any


def assignment(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is JSON or else plain text."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    try:
        return key, json.loads(value)
    except json.JSONDecodeError:
        return key, value


def data_folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)


def add_assignments(parser: argparse.ArgumentParser, flag: str, meaning: str) -> None:
    parser.add_argument(
        flag, type=assignment, nargs="+", action="extend", default=[], metavar="KEY=VALUE", help=meaning
    )


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=data_folder, default="../shared/data", help="data folder (default: %(default)s)")
    add_assignments(parser, "--set", "further settings for truetune alone")
    return parser
