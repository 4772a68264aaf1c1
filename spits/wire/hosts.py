"""Parsing and resolution of host names and ports."""

import ipaddress
import socket
from urllib.parse import urlsplit

from spits.errors import UsageError

LOOPBACK = "127.0.0.1"


def parse_host_and_port(text: str) -> tuple[str, int | None]:
    """Parse `HOST[:PORT]`. An IPv6 host must be in brackets."""
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.netloc == text and parts.username is None:
            return parts.hostname, parts.port or None
    except ValueError:
        pass
    raise UsageError(
        f'"{text}" is not HOST or HOST:PORT. Write it as 0.0.0.0, node7:7700 or [::1]:7700.'
    )


def resolve_host(host: str) -> str:
    """Return an IP address of `host`, preferring IPv4. ZeroMQ cannot bind to a name."""
    try:
        entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UsageError(f'Cannot resolve the host "{host}": {error}.') from None
    *_, socket_address = min(entries, key=lambda entry: entry[0] != socket.AF_INET)
    return str(socket_address[0])


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolve_host(host)).is_loopback


def get_advertised_host(host: str) -> str:
    """Return the address at which other hosts can reach a role that listens on `host`."""
    address = resolve_host(host)
    if not ipaddress.ip_address(address).is_unspecified:
        return address
    import psutil

    interface_stats = psutil.net_if_stats()
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if (
                entry.family == socket.AF_INET
                and name in interface_stats
                and interface_stats[name].isup
            ):
                candidate = ipaddress.ip_address(entry.address)
                if not (candidate.is_loopback or candidate.is_link_local):
                    return entry.address
    return LOOPBACK
