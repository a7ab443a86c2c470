"""truetune eval: print a model's metrics as JSON."""

import json

from truetune import api, console
from truetune.cli.options import SettingsParser


def main(arguments: list[str]) -> int:
    purpose = (
        "Loss, perplexity or accuracy of --model on --data. A run's folder or a checkpoint can stand for the file."
    )
    options = SettingsParser("eval", purpose).parse(arguments)
    console.result(json.dumps(api.evaluate(options.file, **options.settings)))
    return 0
