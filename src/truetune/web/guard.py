"""Who may talk to the page, and which of Gradio's routes are open at all."""

import base64
import ipaddress
import json
import re
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from truetune.errors import InputError
from truetune.web.folders import strings

PASSWORD_VARIABLE = "TRUETUNE_UI_PASSWORD"
_SHORTEST_PASSWORD = 8
_LARGEST_EVENT = 4 << 20
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")
# Gradio also serves files, fetches URLs, runs ffmpeg and stores history on the Hub. The page needs none of that.
_OPEN_ROUTES = re.compile(
    r"/(|config/?|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte|download)/.+"
    r"|gradio_api/(info/?|app_id|upload|upload_progress|cancel|reset/?|queue/(join|data)|(heartbeat|call|run)/.+))"
)
_UNTRUSTED_HEADERS = (b"x-forwarded-host", b"x-gradio-server")  # Gradio builds the page's own address from these
_RESPONSE_HEADERS = {
    b"content-security-policy": b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; "
    b"frame-ancestors 'none'; form-action 'self'; base-uri 'self'",
    b"x-content-type-options": b"nosniff",
    b"referrer-policy": b"same-origin",
    b"cross-origin-resource-policy": b"same-origin",
}


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    password: str | None = field(default=None, repr=False)
    names: Sequence[str] = ()  # what else a browser may call this machine

    def __post_init__(self) -> None:
        if (self.names or not _is_loopback(self.host)) and not self.password:
            raise InputError(
                f"Other computers could reach the page at {[*self.names, self.host][0]}, so it needs a password. "
                f"Set {PASSWORD_VARIABLE} in the environment."
            )
        if self.password and len(self.password) < _SHORTEST_PASSWORD:
            raise InputError(f"{PASSWORD_VARIABLE} needs at least {_SHORTEST_PASSWORD} characters.")

    def knows(self, host_header: str) -> bool:
        """Another site can point a name of its own at this machine, and its scripts then count as this page's."""
        if not (match := _HOST.fullmatch(host_header.lower())):
            return False
        name = match[1] or match[2]
        if _is_loopback(name) or name in map(str.lower, self.names):
            return True
        own_names = self.host.lower(), socket.gethostname().lower()
        return not _is_loopback(self.host) and (name in own_names or _address(name) is not None)

    def admits(self, authorization: str) -> bool:
        if not self.password:
            return True
        scheme, _, encoded = authorization.partition(" ")
        try:
            given = base64.b64decode(encoded).partition(b":")[2]
        except ValueError:
            return False
        return scheme.lower() == "basic" and secrets.compare_digest(given, self.password.encode())


class Guard:
    """ASGI middleware around the whole server."""

    def __init__(self, app: Any, access: Access) -> None:
        self.app, self.access = app, access

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return

        async def send_with_policy(message: Any) -> None:
            if message["type"] == "http.response.start":
                kept = [pair for pair in message.get("headers", ()) if not pair[0].startswith(b"access-control-")]
                message = message | {"headers": [*kept, *_RESPONSE_HEADERS.items()]}
            await send(message)

        if refusal := self._refusal(scope):
            await _refuse(send_with_policy, *refusal)
            return
        if scope["method"] == "POST" and scope["path"] != "/gradio_api/upload":
            body = await _body(receive)
            if not _is_plain_event(body):
                await _refuse(send_with_policy, 400, "Expected a small JSON value that names no file by its URL.")
                return
            receive = _replayed(body, receive)
        headers = [pair for pair in scope["headers"] if pair[0] not in _UNTRUSTED_HEADERS]
        await self.app(scope | {"headers": headers}, receive, send_with_policy)

    def _refusal(self, scope: Any) -> tuple[int, str] | None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        if not self.access.knows(headers.get("host", "")):
            return 403, "This page is not served under that name. See truetune ui --help for --hostname."
        if _is_cross_site(scope, headers):
            return 403, "Requests from other sites are refused."
        if not self.access.admits(headers.get("authorization", "")):
            return 401, "This page needs its password. Any user name will do."
        return None if _OPEN_ROUTES.fullmatch(scope["path"]) else (404, "Not found.")


def _is_cross_site(scope: Any, headers: dict[str, str]) -> bool:
    if "origin" in headers and headers["origin"].partition("://")[2].lower() != headers["host"].lower():
        return True
    follows_link = (scope["method"], scope["path"], headers.get("sec-fetch-dest")) == ("GET", "/", "document")
    return headers.get("sec-fetch-site", "none") not in ("same-origin", "none") and not follows_link


def _is_plain_event(body: bytes) -> bool:
    """Gradio downloads any input that looks like a file and has a URL for its path."""
    try:
        paths = [text for keys, text in strings(json.loads(body)) if keys[-1:] == ("path",)]
    except (ValueError, RecursionError):
        return False
    return len(body) <= _LARGEST_EVENT and not any(path.lower().startswith(("http:", "https:")) for path in paths)


async def _body(receive: Any) -> bytes:
    body, more = b"", True
    while more and len(body) <= _LARGEST_EVENT:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body", False)
    return body


def _replayed(body: bytes, receive: Any) -> Any:
    pending = [{"type": "http.request", "body": body}]

    async def replay() -> Any:
        return pending.pop() if pending else await receive()

    return replay


async def _refuse(send: Any, status: int, text: str) -> None:
    headers = [(b"content-type", b"text/plain; charset=utf-8")]
    headers += [(b"www-authenticate", b'Basic realm="truetune", charset="UTF-8"')] if status == 401 else []
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": text.encode()})


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return name == "localhost" or ((address := _address(name)) is not None and address.is_loopback)
