"""Which files and hosts somebody other than the user may name as images."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from infer_engines.errors import InvalidRequestError

# Narrow on purpose: URL parsers disagree about where the host is once there is an @, a backslash or an escape.
_HOST = r"(?P<host>[a-z0-9._-]+|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?"
_URL = re.compile(rf"(?P<scheme>https?)://{_HOST}(?:[/?#]|\Z)", re.ASCII | re.IGNORECASE)
_USUAL_PORTS = {"http": 80, "https": 443}
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


@dataclass(frozen=True)
class AllowedMedia:
    """What the user has opened with `--allowed_media_domains` and `--allowed_local_media_path`."""

    hosts: tuple[str, ...] = ()  # each a name or an address, with a port unless that is the scheme's usual one
    folder: Path | None = None

    def __post_init__(self) -> None:
        for host in self.hosts:
            if not (isinstance(host, str) and re.fullmatch(_HOST, host.lower())):
                raise InvalidRequestError(f"an allowed host is HOST or HOST:PORT, not {host!r}")
        if self.folder is not None and not self.folder.is_dir():
            raise InvalidRequestError(f"there is no folder {self.folder} to allow images from")

    def has_host_of(self, url: str) -> bool:
        if not (match := _URL.match(url)):
            return False
        host, usual = match["host"].lower(), _USUAL_PORTS[match["scheme"].lower()]
        port = int(match["port"] or usual)
        return not {f"{host}:{port}", host if port == usual else None}.isdisjoint(map(str.lower, self.hosts))


def file_under(folder: Path | None, path: Path) -> Path | None:
    """Where `path` leads from `folder`, if it stays inside. It makes no difference whether the file exists."""
    if folder is None:
        return None
    folder = folder.resolve()
    try:
        real = Path(os.path.realpath(folder / path))
    except (OSError, ValueError):
        raise InvalidRequestError("it is not a valid path") from None
    # At a loop of links `realpath` gives up, and may leave the links after it unresolved.
    return real if real.is_relative_to(folder) and os.path.realpath(real) == str(real) else None


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if inner := ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour:
            ip = inner
        elif ip not in _GLOBAL_UNICAST:
            return False
    return ip.is_global and not ip.is_multicast


def public_addresses(host: str, port: int) -> list[str]:
    """Raises unless all of the host's addresses are public."""
    addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if not all(map(is_public, addresses)):
        name = f"[{host}]" if ":" in host else host
        raise InvalidRequestError(
            f"its URL is, or redirects to, an address that is not public: allow it with --allowed_media_domains "
            f"{name}:{port}"
        )
    return addresses


def connect_if_public(address: tuple[str, int], timeout: float | None, source: None = None) -> socket.socket:
    """It connects to the very addresses that it checked, since a second lookup of the name may give others."""
    host, port = address
    *others, last = public_addresses(host, port)
    for other in others:
        try:
            return socket.create_connection((other, port), timeout, source)
        except OSError:
            continue
    return socket.create_connection((last, port), timeout, source)
