"""Who may use the page: the names under which it is served, and its token or password."""

import base64
import ipaddress
import re
import secrets
import socket
from collections.abc import Sequence

from truetune.endpoint import is_loopback
from truetune.errors import InputError

PASSWORD_VARIABLE = "TRUETUNE_UI_PASSWORD"
_SHORTEST_PASSWORD = 8
_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d+)?")


class Access:
    """The page asks for its password if it has one, and else for a token that is made anew at each start.

    Args:
        host: The address to listen on.
        password: Needed where other computers can reach the page.
        names: What else a browser may call this machine.
    """

    def __init__(self, host: str = "127.0.0.1", password: str | None = None, names: Sequence[str] = ()) -> None:
        if not password and (names or not is_loopback(host)):
            raise InputError(
                f"Other computers could reach the page at {names[0] if names else host}, so it needs a password. "
                f"Set {PASSWORD_VARIABLE} in the environment."
            )
        if password and len(password) < _SHORTEST_PASSWORD:
            raise InputError(f"{PASSWORD_VARIABLE} needs at least {_SHORTEST_PASSWORD} characters.")
        self.host = host
        self.token = None if password else secrets.token_hex(24)
        self._secret = password or str(self.token)
        self._names = [name.lower() for name in names]
        self._single_use_token: str | None = None

    def knows(self, host_header: str) -> bool:
        """Return whether the page is served under this name.

        Another site can point a name of its own at this machine, and its scripts would then count as the page's.
        """
        match = _HOST_HEADER.fullmatch(host_header.lower())
        if match is None:
            return False
        name = match["ipv6"] or match["name"]
        if is_loopback(name) or name in self._names:
            return True
        if is_loopback(self.host):
            return False
        return name in (self.host.lower(), socket.gethostname().lower()) or _address(name) is not None

    def admits(self, authorization: str) -> bool:
        """Return whether an Authorization header has the token or password, as a bearer token or by basic login."""
        scheme, _, credentials = authorization.partition(" ")
        if scheme.lower() in ("bearer", "token"):
            return _same(credentials.encode("latin-1", "replace"), self._secret)  # the bytes that were sent
        if scheme.lower() != "basic":
            return False
        try:
            return _same(base64.b64decode(credentials).partition(b":")[2], self._secret)
        except ValueError:
            return False

    def is_token(self, given: str) -> bool:
        return _same(given.encode(), self.token)

    def new_single_use_token(self) -> str:
        """Make a token for the browser that the page opens itself, whose command line other accounts can read."""
        self._single_use_token = secrets.token_hex(24)
        return self._single_use_token

    def admits_link(self, given: str) -> bool:
        """Return whether the token in a link is good. This uses up a single-use one."""
        if _same(given.encode(), self._single_use_token):
            self._single_use_token = None
            return True
        return self.is_token(given)


def _same(given: bytes, secret: str | None) -> bool:
    return secret is not None and secrets.compare_digest(given, secret.encode())


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
