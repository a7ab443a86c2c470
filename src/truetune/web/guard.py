"""The checks that every request passes before it reaches Gradio."""

import json
import re

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from truetune.web.access import Access
from truetune.web.folders import strings

_LARGEST_EVENT = 4 << 20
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
_NEEDS_TOKEN = (
    "This page needs its token. Open the whole link that truetune ui printed; each start makes a new one.\n"
    "A script sends the token as the header “Authorization: Bearer TOKEN”."
)


class Guard:
    """ASGI middleware around the whole server."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return

        send = _with_policy(send)
        request = Request(scope, receive)
        own_answer = self._own_answer(request)
        if own_answer is None and request.method == "POST" and scope["path"] != "/gradio_api/upload":
            body = await _bounded_body(receive)
            receive = _replayed(body, receive)
            own_answer = _refused_event(body)
        if own_answer is not None:
            await own_answer(scope, receive, send)
            return
        headers = [(name, value) for name, value in scope["headers"] if name not in _UNTRUSTED_HEADERS]
        await self._app({**scope, "headers": headers}, receive, send)

    def _own_answer(self, request: Request) -> Response | None:
        """Return a refusal or a login, or None for a request that goes on to the page."""
        path = request.scope["path"]
        if not self._access.knows(request.headers.get("host", "")):
            text = "This page is not served under that name. See truetune ui --help for --hostname."
            return PlainTextResponse(text, 403)
        if _is_cross_site(request):
            return PlainTextResponse("Requests from other sites are refused.", 403)
        if path == "/" and self._access.admits_link(request.query_params.get("token", "")):
            return self._login(request)
        if not self._is_logged_in(request):
            return self._challenge()
        if not _OPEN_ROUTES.fullmatch(path):
            return PlainTextResponse("Not found.", 404)
        return None

    def _is_logged_in(self, request: Request) -> bool:
        if self._access.admits(request.headers.get("authorization", "")):
            return True
        return self._access.is_token(request.cookies.get(_cookie_name(request.headers), ""))

    def _login(self, request: Request) -> Response:
        """Move the token from the link to a cookie, so that it leaves the address bar."""
        response = RedirectResponse("/", 303)
        response.set_cookie(_cookie_name(request.headers), str(self._access.token), httponly=True, samesite="lax")
        return response

    def _challenge(self) -> Response:
        if self._access.token:
            return PlainTextResponse(_NEEDS_TOKEN, 401)
        headers = {"www-authenticate": 'Basic realm="truetune", charset="UTF-8"'}
        return PlainTextResponse("This page needs its password. Any user name will do.", 401, headers)


def _cookie_name(headers: Headers) -> str:
    """Name it after the port too: a host's cookies are shared by all the pages that it serves."""
    return "truetune-" + re.sub(r"\W", "-", headers["host"])


def _is_cross_site(request: Request) -> bool:
    headers = request.headers
    if "origin" in headers and headers["origin"].partition("://")[2].lower() != headers["host"].lower():
        return True
    if headers.get("sec-fetch-site", "none") in ("same-origin", "none"):
        return False
    follows_link = request.method == "GET" and request.scope["path"] == "/"
    return not (follows_link and headers.get("sec-fetch-dest") == "document")


def _refused_event(body: bytes) -> Response | None:
    """Refuse an event that is too large, or names a file by its URL: Gradio would download that."""
    if len(body) > _LARGEST_EVENT:
        return PlainTextResponse(f"A request can have {_LARGEST_EVENT >> 20} MB at most. Upload data as a file.", 413)
    try:
        paths = [text for keys, text in strings(json.loads(body)) if keys[-1:] == ("path",)]
    except (ValueError, RecursionError):
        return PlainTextResponse("Expected a JSON value.", 400)
    if any(path.lower().startswith(("http:", "https:")) for path in paths):
        return PlainTextResponse("A file cannot be named by its URL.", 400)
    return None


def _with_policy(send: Send) -> Send:
    """Give each response the page's security headers, in place of Gradio's CORS ones."""

    async def send_with_policy(message: Message) -> None:
        if message["type"] == "http.response.start":
            kept = [pair for pair in message.get("headers", ()) if not pair[0].startswith(b"access-control-")]
            message = {**message, "headers": [*kept, *_RESPONSE_HEADERS.items()]}
        await send(message)

    return send_with_policy


async def _bounded_body(receive: Receive) -> bytes:
    """Read the body, but no further than it takes to see that it is too large."""
    body = b""
    while len(body) <= _LARGEST_EVENT:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body", False):
            break
    return body


def _replayed(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that first gives the body that was read already."""
    pending: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        if pending:
            return pending.pop()
        return await receive()

    return replay
