"""Host, Origin and bearer-key checks, against DNS rebinding, cross-site requests and unauthorized devices."""

import ipaddress
import secrets
from collections.abc import Collection

from flask import Response, request
from werkzeug.exceptions import Forbidden

from sb3_lab.games.labyrinth.web.rooms import generate_secret

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}


class Guard:
    def __init__(self, names: Collection[str]) -> None:
        """``names`` are those of this machine that the server answers to, besides the loopback's."""
        self._names = {name.lower() for name in (*LOOPBACK_NAMES, *names)}
        self.host_key = generate_secret()

    def validate_origin(self) -> None:
        """A foreign Host is a rebound DNS name, and a foreign Origin another site. A tunnel may change the port."""
        host = request.headers.get("Host", "").lower()
        name, _, port = host.rpartition(":")
        if (name if port.isdigit() else host).strip("[]") not in self._names:
            raise Forbidden("This server does not answer to that name. Use the address that it printed.")
        if request.headers.get("Origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            raise Forbidden("Requests from other sites are refused.")

    def require_host(self) -> None:
        """Require a loopback client or ``host_key``, for listing runs and starting games."""
        is_local = ipaddress.ip_address(request.remote_addr or "0.0.0.0").is_loopback
        if not (is_local or secrets.compare_digest(get_bearer_key().encode(), self.host_key.encode())):
            raise Forbidden("To join a game here, ask for a link to your seat.")


def get_bearer_key() -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def add_security_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response
