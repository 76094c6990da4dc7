"""Reads `--listen`, and opens the port at which a job's coordinator is reached."""

import errno
import socket

import psutil

from paceline import addresses
from paceline.errors import ClusterError, UsageError
from paceline.settings import require_secret

_ANY = ("", "*", "0.0.0.0", "::")


def listen(text: str | None, option: str) -> socket.socket:
    """Opens the socket. `text` is `HOST[:PORT]`, or None for loopback, and errors call it `option`."""
    host, port = _parse("127.0.0.1" if text is None else text, option)
    if host in _ANY:
        # Tasks tell each other the address by which they reach the coordinator, so it must be a definite one.
        if len(own := _own_hosts()) != 1:
            raise UsageError(f"{option} is {text!r}, which names no one address of this machine. {_choices()}")
        host = own[0]
    require_secret(address := addresses.join(host, port))
    try:
        listener = addresses.listen(address)
    except (OSError, UnicodeError) as error:
        is_taken = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        remedy = "Use another port, or leave it out for a free one." if is_taken else _choices()
        raise ClusterError(f"Cannot listen on {address}: {error}. {remedy}") from None
    bound = listener.getsockname()[0]
    if addresses.is_loopback(bound) and not addresses.is_loopback(host):
        listener.close()
        raise UsageError(f"{option} is {text!r}, which means {bound} here, out of other machines' reach. {_choices()}")
    return listener


def _parse(text: str, option: str) -> tuple[str, int]:
    host, port = str(text).strip().lower(), "0"
    if host.count(":") == 1 or "]:" in host:
        host, _, port = (part.strip() for part in host.rpartition(":"))
    if not port.isdecimal() or int(port) > 65535 or host.isdecimal():
        raise UsageError(f"{option} is {text!r}. Write it as HOST or HOST:PORT.")
    return host.strip("[]"), int(port)


def _own_hosts() -> list[str]:
    found = [entry for entries in psutil.net_if_addrs().values() for entry in entries]
    return [e.address for e in found if e.family == socket.AF_INET and not addresses.is_loopback(e.address)]


def _choices() -> str:
    return f"Use an address of this machine: {', '.join(_own_hosts() or ['127.0.0.1'])}."
