"""The one way to serve HTTP: the page, `serve` and the agents' endpoint all use it."""

import os
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from truetune.errors import InputError

if TYPE_CHECKING:
    import uvicorn
    from starlette.types import ASGIApp

_SECONDS_KEPT_ALIVE = 600  # longer than a client keeps a connection, which could otherwise close as it is used
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def open_socket(host: str, ports: Sequence[int]) -> socket.socket:
    """Listen on the first of `ports` that is free. Who may connect is the caller's concern."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            return socket.create_server((host, port), family=family)
        except OSError as error:
            cause = str(error.strerror or error).partition(" (while")[0]
        except OverflowError:
            cause = "a port is between 0 and 65535"
    raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host.")


def url_of(host: str, listener: socket.socket) -> str:
    """Return the address at which this machine reaches a socket that was opened on `host`."""
    port = listener.getsockname()[1]
    host = _LOOPBACK_OF.get(host, host)
    if ":" in host:
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"


def http_server(app: "ASGIApp") -> "uvicorn.Server":
    """Return the server that runs an app on a socket from `open_socket`."""
    import uvicorn

    config = uvicorn.Config(
        app,
        log_level="info" if os.environ.get("TRUETUNE_DEBUG") else "critical",
        access_log=False,  # it would hold the page's token
        timeout_graceful_shutdown=1,  # an open tab keeps a connection for ever
        timeout_keep_alive=_SECONDS_KEPT_ALIVE,
        ws="none",
        server_header=False,
    )
    return uvicorn.Server(config)
