"""truetune convert: another trainer's config, as truetune's YAML."""

import io
import sys

from truetune.cli.options import SettingsParser
from truetune.config import build_config, dump_config
from truetune.errors import InputError


def main(arguments: list[str]) -> int:
    parser = SettingsParser(
        "convert", "Print an Axolotl, LLaMA-Factory or TRL config, or an OpenAI job, as truetune's YAML."
    )
    options = parser.parse(arguments)
    if not options.file and not options.settings:
        raise InputError("Name the config to convert, as in: truetune convert axolotl.yml > run.yaml")
    text = dump_config(build_config(options.file, **options.settings), only_changed=True)
    if isinstance(sys.stdout, io.TextIOWrapper):  # it is saved as a file, whatever the terminal shows
        sys.stdout.reconfigure(encoding="utf-8")
    sys.stdout.write(text)
    return 0
