"""truetune tokenize: write text as a Megatron pair."""

from truetune import console
from truetune.cli.options import settings_from_flags


def main(arguments: list[str]) -> int:
    settings = settings_from_flags(arguments, "tokenize", "Write text as a Megatron pair at --output_prefix.")
    settings.need("data", "output_prefix")
    from truetune import api

    console.result(console.table(api.tokenize(settings).lines()))
    return 0
