"""Hosts as network namespaces, whose only way to each other is the relay."""

import fcntl
import os
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.link.relay import COUNTER

DEVICE = "slow"
# From linux/if_tun.h.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TUN, _IFF_NO_PI, _IFF_VNET_HDR = 0x1, 0x1000, 0x4000
_TUN_F_CSUM, _TUN_F_TSO4 = 0x1, 0x2


def address(host: int) -> str:
    return f"10.77.0.{host + 1}"


@dataclass
class Network:
    holders: list[int]
    """For each host, a process that keeps its namespace alive."""
    counter: Path
    """Holds the bytes that all lines have carried, IP and TCP headers included."""

    def on(self, host: int, *command: object) -> list[str]:
        return ["nsenter", f"--net=/proc/{self.holders[host]}/ns/net", *map(str, command)]


@contextmanager
def network(hosts: int) -> Iterator[Network]:
    """Each process here ends when its standard input closes, so none outlives the block."""
    with ExitStack() as stack:
        made = Network([], Path(stack.enter_context(tempfile.TemporaryDirectory()), "carried"))
        made.counter.write_bytes(COUNTER.pack(0))
        devices = []
        for host in range(hosts):
            hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
            holder = stack.enter_context(subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            holder.stdout.readline()  # It speaks once it is in its namespace.
            made.holders.append(holder.pid)
            devices.append(_tun(stack))
            subprocess.run(["ip", "link", "set", DEVICE, "netns", str(holder.pid)], check=True, timeout=30)
            setup = f"link set lo up\naddress add {address(host)}/24 dev {DEVICE}\nlink set {DEVICE} up\n"
            subprocess.run(made.on(host, "ip", "-batch", "-"), input=setup.encode(), check=True, timeout=30)
        relay = [sys.executable, "-m", "benchmarks.link.relay", str(made.counter), *map(str, devices)]
        stack.enter_context(subprocess.Popen(relay, stdin=subprocess.PIPE, pass_fds=devices))
        yield made


def _tun(stack: ExitStack) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    stack.callback(os.close, device)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), _IFF_TUN | _IFF_NO_PI | _IFF_VNET_HDR))
    # Segments of 1,500 bytes, handed over in runs: one by one, relaying them would take much of a core.
    fcntl.ioctl(device, _TUNSETOFFLOAD, _TUN_F_CSUM | _TUN_F_TSO4)
    return device
