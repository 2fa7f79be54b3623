"""Hosts and ports."""

import ipaddress
import os
import socket
from urllib.parse import SplitResult, urlsplit

from tasuki.errors import StartupError
from tasuki.settings import Endpoint

BACKLOG = 4096
WILDCARDS = ("0.0.0.0", "::")


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_url(url: str, *schemes: str) -> SplitResult | None:
    """None unless it has one of `schemes`, a host and a usable port, and no user or query."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in schemes and parts.hostname and parts.port != 0
    except ValueError:
        return None
    return parts if usable and parts.username is None and not parts.query else None


def is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
    except OSError:
        raise StartupError(f"--host {host} is not an address, or the name of one") from None
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def bind(host: str, port: int, option: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=_family(host), backlog=BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise StartupError(
            f"cannot listen on {join(host, port)}: {reason}. Choose another {option} or --host"
        ) from None


def advertised(endpoint: Endpoint, port: int, redis: str | None) -> str:
    """Where others reach a worker. For a wildcard, that is the address that Redis sees it by."""
    if endpoint.advertise:
        parts = urlsplit(f"//{endpoint.advertise}")
        return join(parts.hostname or "", parts.port or port)
    if endpoint.host not in WILDCARDS:
        return join(endpoint.host, port)
    try:
        with socket.socket(_family(endpoint.host), socket.SOCK_DGRAM) as probe:
            probe.connect((urlsplit(redis or "").hostname or "", 6379))  # it sends nothing
            own: str = probe.getsockname()[0]
    except OSError:
        own = "127.0.0.1"
    # With Redis on this host, or not to be found yet, that says nothing of how others reach us.
    return join(socket.gethostname() if is_loopback(own) else own, port)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
