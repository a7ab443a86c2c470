"""truetune tokenize: write text as a Megatron pair."""

from truetune import api, console
from truetune.cli.options import SettingsParser


def main(arguments: list[str]) -> int:
    options = SettingsParser("tokenize", "Write text as a Megatron pair at --output_prefix.").parse(arguments)
    console.result(console.table(api.tokenize(options.file, **options.settings).lines()))
    return 0
