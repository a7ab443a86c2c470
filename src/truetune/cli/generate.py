"""truetune generate"""

from truetune import api, console
from truetune.cli.options import SettingsParser
from truetune.config import build_config


def main(arguments: list[str]) -> int:
    purpose = "Answer every prompt of --data with --model, into --output_file. The same command again resumes."
    options = SettingsParser("generate", purpose).parse(arguments)
    config = build_config(options.file, **options.settings)
    config.need("model", "output_file")
    lines = api.generate(options.file, **options.settings)
    console.result(f"{config.sampling.output_file} holds {len(lines):,} completions.")
    return 0
