"""truetune ui: the web page."""

import os
import sys
from contextlib import suppress

from truetune.cli.options import Parser
from truetune.config.paths import refuse_urls


def main(arguments: list[str]) -> int:
    options = _parser().parse(arguments)
    refuse_urls(workspace=options.workspace)
    for folder in options.allow:
        refuse_urls(allow=folder)
    from truetune.web.access import PASSWORD_VARIABLE, Access
    from truetune.web.folders import Folders
    from truetune.web.server import serve

    access = Access(options.host, os.environ.get(PASSWORD_VARIABLE), options.hostname)
    with suppress(KeyboardInterrupt):
        serve(Folders(options.workspace, options.allow), access, options.port, options.open)
    return 0


def _parser() -> Parser:
    parser = Parser("ui", "A web page that goes from data to a tuned model.")
    repeated = {"action": "append", "default": []}
    parser.option("workspace", "the folder that the page reads and writes (default: this one)", default=".")
    parser.option("allow", "another folder that it may read; can be repeated", metavar="DIR", **repeated)
    parser.option("host", "the address to listen on; any but loopback needs TRUETUNE_UI_PASSWORD", default="127.0.0.1")
    parser.option("port", "default: the first free one from 7860", type=int)
    parser.option("hostname", "a name under which browsers reach the page; can be repeated", metavar="NAME", **repeated)
    parser.switch("open", "open a browser (default: on a desktop)", default=sys.stdout.isatty() and _has_desktop())
    return parser


def _has_desktop() -> bool:
    screen = sys.platform in ("darwin", "win32") or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    return bool(screen) and "SSH_CONNECTION" not in os.environ
