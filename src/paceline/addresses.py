"""Reads and writes `host:port`, with IPv6 in brackets, and listens at one."""

import ipaddress
import re
import socket

from paceline.errors import ClusterError

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+(?:%[\w.-]+)?)\]|(?P<name>[\w.-]+))\s*:\s*(?P<port>[0-9]{1,5})", re.I)


def split(address: str) -> tuple[str, int]:
    """The host, without brackets, and the port."""
    match = _ADDRESS.fullmatch(address.strip())
    if not match or int(match["port"]) > 65535:
        raise ClusterError(
            f"{address!r} is not an address. Write it as host:port, with a port up to 65535, "
            "and an IPv6 host in brackets: [::1]:2222."
        )
    return match["ipv6"] or match["name"], int(match["port"])


def join(host: str, port: int | str) -> str:
    """The address `host:port`, with an IPv6 host in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Whether the host is spelled as loopback. A name that resolves to it here may not on another host."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listen(address: str) -> socket.socket:
    """A socket that listens there, or `OSError`. Port 0 takes a free port, and `[::]` serves both families."""
    host, port = split(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=host == "::")
