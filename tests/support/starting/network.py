"""Hosts as namespaces on a bridge that leads nowhere. Each has its own name and its own /etc/hosts."""

import shutil
import subprocess

import pytest


def _can_unshare():
    tools = all(map(shutil.which, ("ip", "unshare", "nsenter")))
    return tools and not subprocess.run(["unshare", "-nmupf", "--mount-proc", "true"], capture_output=True).returncode


needs_namespaces = pytest.mark.skipif(not _can_unshare(), reason="needs root, iproute2 and namespaces")
CONTAINER = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
"""The command is the first process of its own process namespace, and all that it starts ends with it."""


class Host:
    def __init__(self, tasks, name, ip=None):
        self.name, self.ip = name, ip
        self._hosts, lookup = tasks.folder / f"{name}.hosts", tasks.folder / f"{name}.nsswitch"
        self._hosts.write_text("127.0.0.1 localhost\n")
        lookup.write_text("passwd: files\ngroup: files\nhosts: files\n")
        setup = (
            f"ip link set lo up; hostname {name}; mount --bind {self._hosts} /etc/hosts; "
            f"mount --bind {lookup} /etc/nsswitch.conf; echo up >&2; exec cat"
        )
        self.pid = tasks.start(["unshare", "-nmu", "sh", "-ec", setup]).wait_for("up\n").process.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--wd"]

    def run(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True, timeout=60)

    def learn(self, name, ip):
        with self._hosts.open("a") as hosts:
            hosts.write(f"{ip} {name}\n")


def connected_hosts(tasks, names, ipv6=False):
    """They can reach each other, and know no names yet."""
    switch = Host(tasks, "switch")
    switch.run("ip link add name wire type bridge; ip link set wire up")
    hosts = [Host(tasks, name, f"fd00::{n}" if ipv6 else f"10.0.0.{n}") for n, name in enumerate(names, 1)]
    for n, host in enumerate(hosts):
        switch.run(
            f"ip link add name port{n} type veth peer name eth0 netns {host.pid}; ip link set port{n} master wire up"
        )
        host.run(f"ip address add {host.ip}/{'64 nodad' if ipv6 else 24} dev eth0; ip link set eth0 up")
    return hosts
