"""Serves the page."""

import os
import webbrowser
from typing import TYPE_CHECKING

from truetune import console
from truetune.errors import InputError, require
from truetune.files import WORKSPACE_VARIABLE
from truetune.listening import http_server, open_socket, url_of
from truetune.notices import worded_as_flags
from truetune.web.access import PASSWORD_VARIABLE, Access
from truetune.web.folders import Folders
from truetune.web.runs import Runs

if TYPE_CHECKING:
    from starlette.types import ASGIApp

_USUAL_PORTS = range(7860, 7880)


def serve(folders: Folders, access: Access, port: int | None = None, open_browser: bool = False) -> None:
    """Serve the page until Ctrl-C. Its runs go on after that."""
    _enter_workspace(folders)
    ports = _USUAL_PORTS if port is None else [port]
    with open_socket(access.host, ports) as listener, worded_as_flags(False):
        require("gradio", "ui", "truetune ui")
        app = build_app(Runs(folders), access)
        address = url_of(access.host, listener)
        console.say(f"Runs, uploads and exports go in {folders.workspace}. Ctrl-C closes the page; runs go on.")
        if access.token:
            console.result(f"Open {address}/?token={access.token}")
        else:
            console.result(f"Open {address}")
        if open_browser:
            webbrowser.open(f"{address}/?token={access.new_single_use_token()}" if access.token else address)
        http_server(app).run([listener])


def _enter_workspace(folders: Folders) -> None:
    for root in folders.roots[1:]:
        if not root.is_dir():
            raise InputError(f"allow: {root} is not a folder.")
    try:
        folders.private.mkdir(parents=True, exist_ok=True, mode=0o700)
    except OSError as error:
        raise InputError(f"workspace: cannot write to {folders.workspace}: {error.strerror}.") from None
    os.chdir(folders.workspace)  # a relative path means here what it means to a run
    os.environ[WORKSPACE_VARIABLE] = str(folders.workspace)
    os.environ.pop(PASSWORD_VARIABLE, None)  # runs need not have it
    for name in list(os.environ):
        if name.startswith("GRADIO_"):  # these could open what the page keeps shut
            del os.environ[name]
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ["GRADIO_TEMP_DIR"] = str(folders.incoming)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def build_app(runs: Runs, access: Access) -> "ASGIApp":
    """Return the page, its API and its downloads, behind the guard."""
    import gradio
    from fastapi import FastAPI

    from truetune.web import download, page
    from truetune.web.guard import Guard

    app = FastAPI(docs_url=None, redoc_url=None, openapi_url=None)
    download.add_route(app, runs.folders)
    gradio.mount_gradio_app(
        app,
        page.build(runs),
        "/",
        server_name=access.host,
        theme=page.theme(),
        head=page.head(),
        footer_links=[],
        show_error=False,
        run_history=False,
        ssr_mode=False,
        enable_monitoring=False,
        mcp_server=False,
        pwa=False,
    )
    return Guard(app, access)
