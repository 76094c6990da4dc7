"""Runs the coordinator beside the driver, and the other tasks wherever Ray has room for them."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from paceline import addresses
from paceline.errors import ClusterError
from paceline.launcher.call import call_paths, result_path
from paceline.launcher.on_ray import bundle, resources
from paceline.launcher.on_ray.actor import ActorReport, TaskActor
from paceline.launcher.on_ray.connection import connected
from paceline.launcher.options import LaunchOptions
from paceline.launcher.output import Console
from paceline.launcher.plan import JobPlan
from paceline.launcher.process import Process, ProcessSpec
from paceline.launcher.site import Site
from paceline.settings import read_secret, require_secret

_NOTICE_SECONDS = 5.0
_DRAIN_SECONDS = 5.0
_MOST_ATTEMPTS = 5
# Of the driver's environment, these change what the script computes. The rest is the node's.
_FORWARDED = ("KERAS_BACKEND", "PYTHONHASHSEED")


class RayProcess(Process):
    """The driver's handle on a task that a `TaskActor` runs. A request for the next report is always pending."""

    def __init__(
        self, spec: ProcessSpec, console: Console, start_actor: Callable[[], tuple[Any, Any]], result: Path
    ) -> None:
        """`start_actor` makes an actor and asks it to start the task."""
        super().__init__(spec, console)
        self._start_actor = start_actor
        self._attempts = 1
        self.actor, self.answer = start_actor()
        self.has_room = True
        self._result = result
        self._returncode: int | None = None
        self._is_frozen = False

    def poll(self) -> int | None:
        return self._returncode

    def send_signal(self, number: int) -> None:
        self.actor.send_signal.remote(number)

    def kill(self) -> None:
        if self._returncode is None:
            self.actor.kill.remote()

    def is_frozen(self) -> bool:
        return self._is_frozen

    def is_unschedulable(self) -> bool:
        return self.pid is None and not self.has_room

    def take_report(self) -> None:
        """Reads the report that has arrived and asks for the next. A lost actor counts as a killed task."""
        try:
            report: ActorReport = ray.get(self.answer)
        except RayError as error:
            self._returncode = -signal.SIGKILL
            if isinstance(error, RayTaskError) or (isinstance(error, RayActorError) and error.actor_init_failed):
                raise ClusterError(
                    f"A Ray node could not start {self.name}. Install the driver's Paceline and Python on every "
                    f"node, and leave room in its temporary folder. Ray said:\n{error}"
                ) from None
            if self.pid is None and self._attempts < _MOST_ATTEMPTS:
                # Ray goes on placing actors on a dead node until it misses it. The task has not run yet.
                ray.kill(self.actor)
                self.actor, self.answer = self._start_actor()
                self._returncode = None
                self._attempts = self._attempts + 1
                return
            self._console.say(f"Ray lost the actor or the node of {self.name}")
            return
        self.pid = report.pid
        self._is_frozen = report.is_frozen
        self._returncode = report.returncode
        for is_error, data in report.output:
            self.feed_output(data, error=is_error)
        if report.result is not None:
            self._result.write_bytes(report.result)
        if report.returncode is None:
            self.answer = self.actor.report.remote()


class RaySite(Site):
    """Starts tasks on Ray. A placement group holds their resources through restarts, and moves them off a lost node."""

    def __init__(
        self, console: Console, group: PlacementGroup, shares: Mapping[tuple[str, int], resources.Resources], files: Any
    ) -> None:
        super().__init__(console)
        self._group = group
        self._shares = shares
        self._files = files
        self._bundles = {task: index for index, task in enumerate(shares)}
        self._actor_class: Any = ray.remote(TaskActor)
        self._calls: Any = None
        self._checked_at = 0.0

    def start(self, spec: ProcessSpec) -> Process:
        if spec.role == "coordinator":
            return super().start(spec)
        share = self._shares[spec.role, spec.index]
        actor_class = self._actor_class.options(
            num_cpus=share["CPU"],
            num_gpus=share.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, self._bundles[spec.role, spec.index]),
            enable_task_events=False,
        )
        variables = {name: os.environ[name] for name in _FORWARDED if name in os.environ}
        # Ray shows each task only its own GPUs.
        variables |= {**spec.variables, "PACELINE_LOCAL_RANK": "0", "PACELINE_FOLDER": os.getcwd()}
        paths = bundle.own_folders([*spec.import_paths, *_python_path()])
        spec = replace(spec, variables=variables, import_paths=paths, threads=max(1, int(share["CPU"])))
        if self._calls is None:
            self._calls = ray.put({path.name: path.read_bytes() for path in call_paths(self.scratch) if path.exists()})

        def start_actor() -> tuple[Any, Any]:
            actor = actor_class.remote()
            return actor, actor.start.remote(spec, self._files, self._calls, read_secret())

        process = RayProcess(spec, self.console, start_actor, result_path(self.scratch, spec.index))
        self._running.add(process)
        return process

    def relay(self, timeout: float) -> None:
        super().relay(timeout)
        pending = {p.answer: p for p in self._running if isinstance(p, RayProcess) and p.poll() is None}
        for answer in ray.wait(list(pending), num_returns=len(pending), timeout=0)[0] if pending else ():
            pending[answer].take_report()
        unplaced = [process for process in pending.values() if process.pid is None]
        if unplaced and time.monotonic() - self._checked_at > 1:
            self._checked_at = time.monotonic()
            has_room = placement_group_table(self._group)["state"] == "CREATED"
            for process in unplaced:
                process.has_room = has_room

    def end(self, process: Process) -> None:
        if not isinstance(process, RayProcess):
            super().end(process)
            return
        self._running.discard(process)
        process.kill()
        deadline = time.monotonic() + _DRAIN_SECONDS
        try:
            while process.pid is not None and process.poll() is None:
                if not ray.wait([process.answer], timeout=max(0, deadline - time.monotonic()))[0]:
                    break
                process.take_report()
        finally:
            ray.kill(process.actor)


@contextmanager
def open_ray_site(
    options: LaunchOptions, plan: JobPlan, console: Console, listen: str | None, scripts: Sequence[str]
) -> Iterator[RaySite]:
    """Connects to Ray, packs the code, and waits until the cluster has reserved the job's resources."""
    assert plan.ray is not None
    paths = [*(os.path.dirname(os.path.abspath(script)) for script in scripts), *_python_path()]
    paths += [path for paths in plan.import_paths.values() for path in paths]
    files = bundle.pack(bundle.own_folders(paths), [*scripts, *plan.ray.send])
    with connected():
        host = ray.util.get_node_ip_address()
        nodes = [node for node in ray.nodes() if node["Alive"]]
        is_alone = all(node["NodeManagerAddress"] == host for node in nodes) and not plan.ray.autoscale
        pin: dict[str, float] = {}
        if listen is None and is_alone and not read_secret():
            pin = {f"node:{host}": 0.001}  # The job stays on loopback, so a node that comes later is of no use.
        elif listen is None:
            require_secret(listen := addresses.join(host, 0))  # before the job asks for any resources
        capacities = [node["Resources"] for node in nodes]
        shares = resources.shares(plan, capacities)
        if not plan.ray.autoscale and not resources.could_fit(list(shares.values()), capacities):
            raise ClusterError(_too_small(options, list(shares.values()), capacities))
        group = placement_group([share | pin for share in shares.values()])
        try:
            with RaySite(console, group, shares, ray.put(files)) as site:
                site.listen(listen, options.name("listen"))
                _wait_for_room(group, resources.in_words(list(shares.values())), plan.settings.patience, console)
                yield site
        finally:
            remove_placement_group(group)


def _python_path() -> list[str]:
    return list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))


def _too_small(
    options: LaunchOptions, wanted: Sequence[resources.Resources], nodes: Sequence[resources.Resources]
) -> str:
    largest = max(nodes, key=lambda node: (node.get("GPU", 0), node.get("CPU", 0)))
    names = ", ".join(map(options.name, ("workers", "cpus_per_worker", "gpus_per_worker", "cpus_per_server")))
    return (
        f"The Ray cluster cannot hold this job, whose {len(wanted)} tasks ask for {resources.in_words(wanted)}. "
        f"It has {resources.in_words(nodes)} in all, and {resources.in_words([largest])} on its largest node. "
        f"Ask for less ({names}), or set {options.name('autoscale')} if the cluster adds nodes on demand."
    )


def _wait_for_room(group: PlacementGroup, wanted: str, patience: float, console: Console) -> None:
    began, notice = time.monotonic(), _NOTICE_SECONDS
    while not group.wait(1):
        waited = time.monotonic() - began
        if waited > min(notice, patience):
            free = resources.in_words([ray.available_resources()])
            state = f"waited {waited:.0f} s for {wanted} on Ray, which has {free} free"
            if waited > patience:
                raise ClusterError(f"The job {state}. Ask for less, end other Ray jobs, or raise PACELINE_PATIENCE.")
            console.say(f"the job has {state}")
            notice *= 2
