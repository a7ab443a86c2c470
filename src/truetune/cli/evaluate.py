"""truetune eval"""

import json

from truetune import api, console
from truetune.settings.flags import parse_flags


def main(arguments: list[str]) -> int:
    file, settings = parse_flags(arguments)
    console.result(json.dumps(api.evaluate(file, **settings)))
    return 0
