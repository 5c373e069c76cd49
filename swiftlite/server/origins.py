"""Keeps other sites' pages out of a server that has no key. A browser sends their requests to any address.

Starlette's `TrustedHostMiddleware` cannot pass every IP address or say which flag allows a name, and `CORSMiddleware`
only hides the answer to a request that it has let run.
"""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from infer_engines import checks

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", re.ASCII)


class Refusal(NamedTuple):
    code: str
    message: str


@dataclass(frozen=True)
class HostPolicy:
    listens_on: str = "127.0.0.1"
    allowed: tuple[str, ...] = ()  # each as HOST or HOST:PORT

    def __post_init__(self) -> None:
        for entry in self.allowed:
            if not _name_in(entry):
                raise checks.refusal("--allowed_hosts", "HOST or HOST:PORT, with no scheme, path or wildcard", entry)

    def check_host(self, headers: Mapping[str, str]) -> Refusal | None:
        """A site can point its own name at our address, and its pages then count as ours. An IP address is safe."""
        host = headers.get("host", "localhost")  # a browser always sends one
        names = {"localhost", self.listens_on.lower(), socket.gethostname().lower(), *map(_name_in, self.allowed)}
        if (name := _name_in(host)) and (name in names or _address(name)):
            return None
        advice = f": if that name is yours, start it with --allowed_hosts {host}" if name else ""
        return Refusal("host_not_allowed", f"this server does not answer to the name {host!r}{advice}")

    def check_page(self, headers: Mapping[str, str], *, linkable: bool) -> Refusal | None:
        """A plain GET has no `Origin`, only `Sec-Fetch-Site`. Any site's link may open what is `linkable` in a tab."""
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if site == "same-origin" or (origin is None and site in (None, "none")):
            return None
        if linkable and origin is None and headers.get("sec-fetch-dest") == "document":
            return None
        page = (origin or "").lower().partition("://")[2]
        own = [] if site else [headers.get("host", "")]  # `Host` has no scheme, so the browser's word comes first
        if page and _plain(page) in map(_plain, [*own, *self.allowed]):
            return None
        advice = f": if it is your proxy's, start the server with --allowed_hosts {page}" if _name_in(page) else ""
        message = f"a web page of {origin or 'another origin'} may not use this server{advice}"
        return Refusal("origin_not_allowed", message)


def is_loopback(host: str) -> bool:
    address = _address(host.removeprefix("::ffff:"))
    return address is not None and address.is_loopback


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name)
    return None


def _name_in(authority: str) -> str | None:
    match = _AUTHORITY.fullmatch(authority.lower())
    return match and (match[1] or match[2])


def _plain(authority: str) -> str:
    """As in `Origin`, which leaves a default port out."""
    return re.sub(":(80|443)$", "", authority.lower())
