"""Serves the page."""

import os
import socket
import webbrowser
from typing import Any

from truetune import console
from truetune.errors import InputError, require
from truetune.web.folders import Folders
from truetune.web.guard import PASSWORD_VARIABLE, Access, Guard

DEFAULT_PORT = 7860
_PORTS_TRIED = 20


def serve(folders: Folders, access: Access, port: int | None = None, open_browser: bool = False) -> None:
    """Until Ctrl-C. Runs go on after that."""
    _enter(folders)
    with _listen(access.host, port) as listener:
        app = _app(folders, access)
        import uvicorn

        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(access.host, access.host)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        console.say(f"Runs, uploads and exports go in {folders.workspace}. Ctrl-C closes the page; runs go on.")
        console.result(f"Open {address}")
        if open_browser:
            webbrowser.open(address)
        # An open tab keeps a connection for ever, so shutting down does not wait for it.
        level = "info" if os.environ.get("TRUETUNE_DEBUG") else "critical"
        config = uvicorn.Config(app, log_level=level, timeout_graceful_shutdown=1, ws="none", server_header=False)
        uvicorn.Server(config).run([listener])


def _enter(folders: Folders) -> None:
    for root in folders.roots[1:]:
        if not root.is_dir():
            raise InputError(f"allow: {root} is not a folder.")
    try:
        folders.private.mkdir(parents=True, exist_ok=True, mode=0o700)
    except OSError as error:
        raise InputError(f"workspace: cannot write to {folders.workspace}: {error.strerror}.") from None
    os.chdir(folders.workspace)  # a relative path means here what it means to a run
    for name in [name for name in os.environ if name.startswith("GRADIO_") or name == PASSWORD_VARIABLE]:
        del os.environ[name]  # Gradio's variables could open what the page keeps shut
    os.environ |= {
        "GRADIO_ANALYTICS_ENABLED": "False",
        "GRADIO_TEMP_DIR": str(folders.private / "incoming"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for number in range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TRIED) if port is None else [port]:
        try:
            return socket.create_server((host, number), family=family)
        except (OSError, OverflowError) as error:
            cause = str(error).partition(" (while")[0]
    raise InputError(f"Cannot listen on {host}, port {number}: {cause}. Choose another --port or --host.")


def _app(folders: Folders, access: Access) -> Guard:
    gradio = require("gradio", "ui", "truetune ui")
    from fastapi import FastAPI

    from truetune.web import download, page
    from truetune.web.runs import Runs

    app: Any = FastAPI(docs_url=None, redoc_url=None, openapi_url=None)
    download.add_route(app, folders)
    gradio.mount_gradio_app(
        app,
        page.build(Runs(folders)),
        "/",
        server_name=access.host,
        theme=page.theme(),
        head=page.style(),
        footer_links=[],
        show_error=False,
        run_history=False,
        ssr_mode=False,
        enable_monitoring=False,
        mcp_server=False,
        pwa=False,
    )
    return Guard(app, access)
