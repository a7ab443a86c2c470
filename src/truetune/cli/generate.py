"""truetune generate"""

from truetune import api, console
from truetune.cli.options import SettingsParser
from truetune.config import build_settings


def main(arguments: list[str]) -> int:
    purpose = "Answer every prompt of --data with --model, into --output_file. The same command again resumes."
    options = SettingsParser("generate", purpose).parse(arguments)
    settings = build_settings(options.file, **options.settings)
    settings.need("model", "output_file")
    lines = api.generate(options.file, **options.settings)
    console.result(f"{settings.output_file} holds {len(lines):,} completions.")
    return 0
