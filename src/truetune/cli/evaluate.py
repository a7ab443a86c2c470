"""truetune eval"""

import json

from truetune import api, console
from truetune.cli.options import SettingsParser


def main(arguments: list[str]) -> int:
    options = SettingsParser("eval", "Loss, perplexity or preference accuracy of --model on --data.").parse(arguments)
    console.result(json.dumps(api.evaluate(options.file, **options.settings)))
    return 0
