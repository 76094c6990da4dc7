"""Hosts that share nothing but a network: each has its own disk, name and processes, and can lose its power."""

import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from starting.network import CONTAINER, connected_hosts
from starting.tasks import SECRET, tf_config

LEASE = 5


class Machine:
    """Every machine has a disk at `mount`. The test sees this one's at `disk`."""

    def __init__(self, tasks, host, environ):
        self._tasks, self._host = tasks, host
        self.mount, self.disk = tasks.folder / "disk", tasks.folder / f"disk-of-{host.name}"
        self.mount.mkdir(exist_ok=True)
        (self.disk / "tmp").mkdir(parents=True)
        host.run(f"mount --bind {self.disk} {self.mount}")
        self._environ = environ | SECRET | {"TMPDIR": self.mount / "tmp", "PACELINE_LEASE": LEASE}

    def boot(self, script, *arguments, **environ):
        self._host.run("ip link set eth0 up")
        command = [*self._host.enter, *CONTAINER, sys.executable, Path(__file__).with_name(script), *arguments]
        self.task = self._tasks.start(command, self._environ | environ)
        return self.task

    def crash(self):
        """The cable goes first, so that nobody is told; and no process lives to see another die."""
        self._host.run("ip link set eth0 down")
        kill_together(psutil.Process(self.task.process.pid).children(recursive=True))
        self.task.kill()

    def wipe(self, folder):
        shutil.rmtree(self.disk / folder)
        (self.disk / "tmp").mkdir(exist_ok=True)


def machines(tasks, *kinds):
    """One for each of `kinds`, such as "chief", "worker" and "ps", with its TF_CONFIG."""
    hosts = connected_hosts(tasks, [f"node-{number}" for number in range(len(kinds))])
    jobs, places = {}, []
    for kind, host in zip(kinds, hosts, strict=True):
        places.append((kind, len(jobs.setdefault(kind, []))))
        jobs[kind].append(f"{host.name}:2222")
        for other in hosts:
            host.learn(other.name, other.ip)
    return [Machine(tasks, host, tf_config(jobs, *place)) for host, place in zip(hosts, places, strict=True)]


def release(task):
    """Lets a script go on from its pause."""
    task.process.stdin.write(b"\n")
    task.process.stdin.flush()


def kill_together(processes):
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                act(process)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                time.sleep(0.02)
