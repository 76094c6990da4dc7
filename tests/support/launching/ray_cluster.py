"""A real Ray cluster in network and process namespaces of its own, whose nodes cannot see the driver's folder."""

import os
import secrets
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from launching.commands import Command

HEAD = "10.77.0.1"
ADDRESS = f"{HEAD}:6379"  # The namespace has all ports to itself.
_RAY = Path(sys.executable).with_name("ray")
_OWN_PROCESSES = ["--pid", "--fork", "--kill-child", "--mount-proc"]
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_memory_monitor_refresh_ms": "0", "RAY_prestart_worker_first_driver": "0"}


class RayCluster:
    def __init__(self):
        self.root = Path(tempfile.mkdtemp(prefix="ray"))  # short, since Ray keeps sockets in it
        self.home, self.temporary = self.root / "home", self.root / "tmp"
        """The driver's folder, and the temporary folder of every machine."""
        self.home.mkdir()
        self.temporary.mkdir()
        self._environ = {k: v for k, v in os.environ.items() if k not in ("CUDA_VISIBLE_DEVICES", "RAY_ADDRESS")}
        self._environ |= _QUIET | {"TMPDIR": str(self.temporary), "RAY_TMPDIR": str(self.root), "HOME": str(self.root)}
        self._environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        setup = f"ip link set lo up && ip address add {HEAD}/24 dev lo && echo up && exec sh -c 'sleep 3000 & wait'"
        self._commands = [holder := Command(["unshare", "--net", *_OWN_PROCESSES, "sh", "-c", setup])]
        holder.hear("up")
        (self._init,) = psutil.Process(holder.popen.pid).children()

    def start(self, *arguments, **environ):
        """As the driver's user would."""
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--pid", "--mount", f"--wd={self.home}"]
        self._commands.append(command := Command([*enter, *arguments], env=self._environ | environ))
        return command

    def add_node(self, number, *options):
        """Node 1 is the head. Any other has processes of its own, which all end if its command is killed."""
        head = ["--head", "--include-dashboard=false", "--no-monitor", "--port=6379"]
        role = ["--include-log-monitor=false", *(head if number == 1 else [f"--address={ADDRESS}"])]
        ports = [f"--min-worker-port={10000 + 500 * number}", f"--max-worker-port={10499 + 500 * number}"]
        start = [_RAY, "start", "--block", "--disable-usage-stats", f"--node-ip-address=10.77.0.{number}", *role]
        hide = ["sh", "-c", f'cd / && mount -t tmpfs none {self.home} && exec "$@"', "sh"]
        unshare = ["unshare", "--mount", *(_OWN_PROCESSES if number > 1 else ())]
        memory = "--object-store-memory=100000000"
        node = self.start(
            *unshare, *hide, *start, *ports, memory, *options, TEST_NODE=str(number), PYTHONUNBUFFERED="1"
        )
        node.hear("Ray runtime started")
        return node

    def kill(self, command, number=signal.SIGKILL):
        """The command itself, and not the `nsenter` that waits for it."""
        psutil.Process(command.popen.pid).children()[0].send_signal(number)

    def processes(self):
        namespace, found = os.readlink(f"/proc/{self._init.pid}/ns/net"), []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") == namespace:
                    found.append((process, " ".join(process.cmdline())))
        return found

    def close(self):
        self._init.kill()  # and with it every process in the namespace
        for command in reversed(self._commands):
            with suppress(Exception):
                command.popen.wait(30)
            command.close()
        shutil.rmtree(self.root)
