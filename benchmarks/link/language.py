"""A small language model over the slow link: Streaming DiLoCo against DDP, on the same tokens."""

import json
import os
import secrets
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import msgspec

from benchmarks.entries import script
from benchmarks.job import Job, JobError
from benchmarks.launch import Launch
from benchmarks.link.language_recipes import ENTRIES, MODEL, STEPS, Outcome
from benchmarks.link.network import DEVICE, Network, address, network
from benchmarks.report import print_table, spread
from benchmarks.rounds import Run, alternate, note
from benchmarks.workloads import WORKERS

NAMES = list(ENTRIES)
_PORT = 7001  # Each run has new namespaces, so it is free.
_LONGEST_SECONDS = 900
Outcomes = dict[str, list[Outcome]]


def measure(run: Run) -> None:
    fresh: Outcomes = {}
    for name in alternate(run.chosen(NAMES), run.rounds or 1):
        note(f"starting {name}")
        with run.attempt(name, "the language model"):
            outcome = _train(name, seed=len(fresh.get(name, [])))
            fresh.setdefault(name, []).append(outcome)
    known = _kept(run.results, fresh) if run.results else fresh
    _print({name: known[name] for name in NAMES if name in known})
    if earlier := [name for name in known if name not in fresh]:
        print(f"From an earlier run: {', '.join(earlier)}.\n")


def _train(name: str, seed: int) -> Outcome:
    on_link = ENTRIES[name].on_link
    if on_link and not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        raise JobError("/dev/net/tun cannot be opened. Run as root, or give the container that device.")
    environ = {
        "GLOO_SOCKET_IFNAME": DEVICE if on_link else "lo",
        "PACELINE_SECRET": secrets.token_hex(16),
        "PACELINE_TRANSPORT": "tcp",  # These hosts share memory, which would go around the link.
    }
    with (
        network(WORKERS) if on_link else nullcontext() as hosts,
        Job(partial(_commands, hosts=hosts, seed=seed), name, environ) as job,
    ):
        paths = [job.folder / f"{index}.json" for index in range(WORKERS)]
        job.wait_for("every worker had finished", lambda: all(map(Path.exists, paths)), _LONGEST_SECONDS)
        outcomes = [msgspec.json.decode(path.read_bytes(), type=Outcome) for path in paths]
    return max(outcomes, key=lambda outcome: outcome.waiting)


def _commands(name: str, folder: Path, *, hosts: Network | None, seed: int) -> Launch:
    """Worker i is on host i. Paceline's coordinator is on worker 0's."""
    cluster = {"worker": [f"{address(host)}:{_PORT}" for host in range(WORKERS)]}
    commands = []
    for index in range(WORKERS):
        (scratch := folder / f"host-{index}").mkdir()
        if ENTRIES[name].method == "ddp":
            first = address(0) if hosts else "127.0.0.1"
            settings = [f"MASTER_ADDR={first}", f"MASTER_PORT={_PORT}", f"RANK={index}", f"WORLD_SIZE={WORKERS}"]
        else:
            settings = [f"TF_CONFIG={json.dumps({'cluster': cluster, 'task': {'type': 'worker', 'index': index}})}"]
        program = script("link_language", name, folder, seed, *[hosts.counter] if hosts else [])
        command = ["env", f"TMPDIR={scratch}", *settings, sys.executable, *program]
        commands.append(hosts.on(index, *command) if hosts else command)
    return Launch(commands)


def _kept(folder: Path, fresh: Outcomes) -> Outcomes:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "language.json"
    known = (msgspec.json.decode(path.read_bytes(), type=Outcomes) if path.exists() else {}) | fresh
    path.write_bytes(msgspec.json.encode(known))
    return known


def _print(known: Outcomes) -> None:
    rows = []
    for name, outcomes in known.items():
        entry = ENTRIES[name]
        on_link, scale = outcomes * entry.on_link, STEPS / entry.steps
        # Each round has its own seed, so losses are compared round by round.
        losses = list(zip(outcomes, known.get("lm-ddp", []), strict=False)) * (entry.steps == STEPS)
        peer = [each.bytes * STEPS / ENTRIES["lm-ddp-link"].steps for each in known.get("lm-ddp-link", [])[:1]]
        rows.append(
            [
                f"`{name}`",
                f"`{entry.method}`, rate {entry.rate:g}",
                spread([outcome.loss for outcome in outcomes] * (entry.steps == STEPS), ".4f"),
                spread([ours.loss / theirs.loss - 1 for ours, theirs in losses], "+.1%"),
                spread([outcome.bytes * scale / 1e6 for outcome in on_link], ",.1f"),
                spread([theirs / (outcome.bytes * scale) for outcome in on_link for theirs in peer], ",.0f"),
                spread([outcome.seconds * scale for outcome in on_link], ",.0f"),
                spread([outcome.waiting / outcome.seconds for outcome in on_link], ".1%"),
            ]
        )
    print_table(
        f"A language model on {STEPS * WORKERS * MODEL.batch * MODEL.length:,} tokens",
        ["Entry", "Settings", "Loss", "Over ddp's", "Megabytes", "Times fewer", "Seconds", "Waiting"],
        rows,
    )
