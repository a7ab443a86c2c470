"""truetune eval"""

import json

from truetune import api, console
from truetune.settings.flags import settings_from_flags


def main(arguments: list[str]) -> int:
    console.result(json.dumps(api.evaluate(settings_from_flags(arguments))))
    return 0
