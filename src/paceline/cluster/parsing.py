"""Reads the names, numbers and addresses in which a cluster is described, as people type them."""

import difflib
import ipaddress
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from paceline import addresses
from paceline.errors import ClusterError

Environ = Mapping[str, str]


def one_of(what: str, value: object, choices: Collection[str]) -> str:
    """`value` in lower case, if it is among `choices`. The error begins with `what`, and suggests a near one."""
    if (word := str(value).strip().lower()) in choices:
        return word
    near = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(word, choices, 1))
    raise ClusterError(f"{what} {value!r}, which is unknown.{near} Use one of {', '.join(choices)}.")


def number(name: str, value: object) -> int:
    """`value` as a whole number from 0. The error calls it `name`."""
    if not ((text := str(value).strip()).isdecimal() and len(text) < 20):
        raise ClusterError(f"{name} is {value!r}. Use a whole number from 0.")
    return int(text)


def variable(environ: Environ, *names: str, default: int = 0) -> int:
    """The number in the first of these variables that is set."""
    return next((number(name, environ[name]) for name in names if environ.get(name, "").strip()), default)


def address(name: str, text: str) -> str:
    """`host:port` in one spelling, so that two sources can be compared. Errors call it `name`."""
    try:
        host, port = addresses.split(text.lower())
    except ClusterError as error:
        raise ClusterError(f"{name}: {error}") from None
    if ":" not in host and not host.replace(".", "").isdecimal():
        return addresses.join("127.0.0.1" if host == "localhost" else host, port)
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        raise ClusterError(f"{name}: {host!r} is not an IP address. Correct it, or use the host's name.") from None
    if ip.is_unspecified:
        raise ClusterError(f"{name}: other tasks cannot connect to {text.strip()}. Use the host's name or address.")
    return addresses.join(str(ip), port)


def address_list(name: str, given: object) -> tuple[str, ...]:
    """Addresses from a sequence, a string with commas or spaces between them, or a map from index to address."""
    if isinstance(given, Mapping):
        by_index = {number(f"An index of {name}", key): value for key, value in given.items()}
        if missing := [index for index in range(len(given)) if index not in by_index]:
            raise ClusterError(
                f"{name} has no address for index {missing[0]}. List every task, from 0: each must know the whole job."
            )
        given = [by_index[index] for index in range(len(given))]
    if given is None or isinstance(given, str):
        given = [given or ""]
    entries: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(entry, str) for entry in entries):
        raise ClusterError(f'{name} is {given!r}. Use a list of addresses, such as ["node-a:2222", "node-b:2222"].')
    return tuple(address(name, text) for entry in entries for text in entry.replace(",", " ").split())
