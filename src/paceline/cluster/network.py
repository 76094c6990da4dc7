"""Finds which of this host's addresses to listen on, and to give to other tasks."""

import ipaddress
import logging
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from paceline import addresses
from paceline.errors import ClusterError

_log = logging.getLogger("paceline")


def resolve(name: str, patience: float) -> list[str]:
    """The IP addresses of `name`. It waits, since a scheduler may publish a task's name only after its start."""
    began, notice = time.monotonic(), 0.0
    while True:
        try:
            return _lookup(name)
        except (OSError, UnicodeError) as error:
            waited = time.monotonic() - began
            if waited >= patience or isinstance(error, UnicodeError):
                raise ClusterError(
                    f"The name {name} has not resolved in {waited:.0f} s: {error}. Check its spelling and this host's "
                    "DNS, list an IP address instead, or raise PACELINE_PATIENCE."
                ) from None
            if waited >= notice:
                _log.warning("the name %s does not resolve yet; waited %.0f of %g s", name, waited, patience)
                notice = max(10.0, 2 * waited)
            time.sleep(min(0.5, patience - waited))


def listen_host(name: str, patience: float) -> str:
    """Where to bind so that whoever connects to `name` arrives.

    Only an address of this host that every host finds under the name will do. Debian maps a host's own name to
    127.0.1.1, and a Kubernetes Service or a NAT has an address of its own: for those, every interface.
    """
    if addresses.is_loopback(name):
        return name
    found = resolve(name, patience)
    if len(found) == 1 and _is_own(found[0]):
        return found[0]
    return every_interface(*found)


def every_interface(*known_as: str) -> str:
    """The wildcard for the families of these addresses. Loopback says nothing of the family that others use."""
    is_hidden = all(map(addresses.is_loopback, known_as))
    return "::" if any(":" in ip for ip in (*known_as, *(_interfaces() if is_hidden else ()))) else "0.0.0.0"


def first_interface(otherwise: str) -> str:
    """This host's first outside address, for when it knows no other host to find a route to."""
    return next(iter(_interfaces()), otherwise)


def reachable_host(own: str | None, hosts: Sequence[str], patience: float) -> str:
    """This host's IP address for the job's `hosts`, of which the first is the coordinator's."""
    if addresses.is_loopback(hosts[0]):
        return hosts[0]
    first = resolve(hosts[0], patience)
    # Gloo cannot mix families, so the coordinator's decides for all.
    is_ipv6 = all(":" in ip for ip in first)
    for ip in resolve(own, patience) if own else ():
        if (":" in ip) == is_ipv6 and _is_own(ip):
            return ip
    for name in hosts:
        for ip in resolve(name, patience):
            if not addresses.is_loopback(ip) and (source := _route_to(ip)):
                return source
    return first_interface(first[0])


def own_address(name: str, patience: float) -> str:
    """The address that the user chose with PACELINE_HOST."""
    for ip in resolve(name, patience):
        if _is_own(ip):
            return ip
    raise ClusterError(
        f"PACELINE_HOST is {name}, which is not an address at which others can reach this host. "
        f"Unset it, or use one of: {', '.join(_interfaces())}."
    )


def _lookup(name: str) -> list[str]:
    """IPv4 first."""
    entries = sorted(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM), key=lambda entry: entry[0])
    return list(dict.fromkeys(str(entry[4][0]) for entry in entries))


def _datagram_socket(ip: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM)


def _is_own(ip: str) -> bool:
    with suppress(OSError), _datagram_socket(ip) as probe:
        probe.bind((ip, 0))
        return not addresses.is_loopback(ip)
    return False


def _route_to(ip: str) -> str | None:
    """The address from which this host would send to `ip`. Nothing is sent."""
    with suppress(OSError), _datagram_socket(ip) as probe:
        probe.connect((ip, 9))
        return str(probe.getsockname()[0])
    return None


def _interfaces() -> list[str]:
    """This host's addresses that another might reach, IPv4 first."""
    found = [
        ipaddress.ip_address(entry.address)
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    return [str(ip) for ip in sorted(found, key=lambda ip: ip.version) if not (ip.is_loopback or ip.is_link_local)]
