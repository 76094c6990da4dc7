"""`--on ray`: what is sent and what fits, then jobs on a real Ray cluster."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import time

import pytest

from launching.commands import PACELINE, SCRIPTS, checked_results, lives
from launching.ray_cluster import ADDRESS, RayCluster
from paceline.errors import UsageError
from paceline.launcher.on_ray import bundle, resources

ON_RAY = [*PACELINE, "run", "--on", "ray"]
SECRET = secrets.token_hex(16)


def test_modules_are_sent_but_not_data_or_environments(tmp_path, monkeypatch):
    sent = ["train.py", "nets/deep/block.py", "nets/small.py", "settings/run.yaml"]
    for name in [*sent, "notes.txt", "data/images/x.py", ".venv/site.py", "nets/weights.bin"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "nets" / "loop").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    packed = bundle.pack(bundle.own_folders([".", os.path.dirname(os.__file__), pytest.__path__[0]]), ["settings"])
    assert packed.files == {str(tmp_path / name): name.encode() for name in sent}
    assert packed.is_here()
    (tmp_path / "train.py").write_text("another version")
    assert not packed.is_here()
    os.truncate("nets/weights.bin", 200 << 20)
    with pytest.raises(UsageError, match=r"100 MiB at .*weights\.bin"):
        bundle.pack([], ["nets"])


@pytest.mark.parametrize(
    ("wanted", "fits"),
    [
        ([{"CPU": 3}] * 2 + [{"CPU": 1}] * 2, True),
        ([{"CPU": 0.1}] * 80, True),
        ([{"CPU": 1, "GPU": 0.5}] * 2, True),
        ([{"CPU": 5}], False),
        ([{"CPU": 1, "GPU": 1}] * 2, False),
        ([{"CPU": 3, "GPU": 0.5}] * 2, False),
        ([{"CPU": 3}] * 2 + [{"CPU": 1}] * 3, False),
    ],
)
def test_a_job_is_measured_against_each_node_and_against_all(wanted, fits):
    assert resources.could_fit(wanted, [{"CPU": 4, "GPU": 1}, {"CPU": 4}]) == fits


def test_without_ray_the_extra_is_named():
    code = "import sys, paceline; sys.modules['ray'] = None; paceline.launch(print, on='ray')"
    assert 'pip install ".[ray]"' in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.fixture
def cluster():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs root and iproute2, for a network namespace")
    cluster = RayCluster()
    for name in ("comeback.py", "slope.py", "act.py"):
        shutil.copy(SCRIPTS / name, cluster.home)
    yield cluster
    cluster.close()


def wait_until_nothing_is_left(cluster):
    def leftovers():
        words = ("ray::TaskActor", "paceline.", "reaper.py", "comeback.py", "act.py", "time.sleep")
        running = [command for _, command in cluster.processes() if any(word in command for word in words)]
        return running + list(cluster.temporary.glob("paceline-*"))

    deadline = time.monotonic() + 60
    while leftovers() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert leftovers() == []


@pytest.mark.timeout(600)
def test_a_job_on_ray_outlives_a_killed_worker_and_matches_one_process(cluster, tmp_path):
    cluster.add_node(1, "--num-cpus=2", "--num-gpus=2")
    job = cluster.start(*ON_RAY, "--workers", "2", "comeback.py", tmp_path, "process", PACELINE_SECRET=SECRET)
    job.hear("training")
    assert not any(SECRET in command for _, command in cluster.processes())
    assert job.finish() == 0
    results = checked_results(job)
    assert lives(tmp_path) == [1, 2]
    assert sorted(result["gpus"] for result in results) == ["0", "1"]
    assert all(result["cwd"] != str(cluster.home) for result in results)
    assert list((cluster.home / "run").rglob("*.safetensors"))
    wait_until_nothing_is_left(cluster)
    assert SECRET not in job.output
    assert [path for path in cluster.root.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_killed_actor_and_a_lost_node_cost_only_their_worker(cluster, tmp_path):
    # Workers need a GPU, so each has a node of its own, and the head is left to the server.
    cluster.add_node(1, "--num-cpus=2")
    nodes = {number: cluster.add_node(number, "--num-cpus=1", "--num-gpus=1") for number in (2, 3)}
    command = [*ON_RAY, "--workers", "2", "--servers", "1", "--cpus-per-server", "2"]
    command += ["comeback.py", tmp_path, "parent", "host"]
    refused = cluster.start(*command, RAY_ADDRESS=ADDRESS)
    assert refused.finish() == 1 and "PACELINE_SECRET" in refused.output
    job = cluster.start(*command, RAY_ADDRESS=ADDRESS, PACELINE_SECRET=SECRET)
    job.hear("Ray lost the actor or the node of worker 1")
    cluster.kill(nodes[int(job.hear(r"take my host, (\d)")[1])])
    job.hear("worker 1 waits for a machine")
    cluster.add_node(4, "--num-cpus=1", "--num-gpus=1")
    assert job.finish() == 0
    assert len(checked_results(job)) == 2
    assert lives(tmp_path) == [1, 3]
    assert job.output.endswith("restarts of worker 1: 2\n")


LAUNCH = """
import os, ray, paceline, neighbour

def work(base):
    return base + neighbour.VALUE + paceline.Cluster.detect().index, open("words.txt").read(), os.environ["TEST_NODE"]

print("got", paceline.launch(work, 10, on="ray", send="words.txt"), ray.is_initialized())
ray.init("auto")
try:
    paceline.launch(lambda: 1 / 0, on="ray", workers=1, max_restarts=0)
except paceline.PacelineError as error:
    print("caught", str(error).splitlines()[-1], ray.is_initialized())
hog = ray.util.placement_group([{"CPU": 2}])
assert hog.wait(60)
os.environ["PACELINE_PATIENCE"] = "1"
paceline.launch(work, 10, on="ray")
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_launch_on_ray_and_every_way_that_a_job_cannot_start_or_is_cut_short(cluster):
    def refusal(*flags, **environ):
        command = cluster.start(*ON_RAY, *flags, "act.py", "exit0", **environ)
        assert command.finish() == 1 and "Traceback" not in command.output
        return command.output

    assert "ray start --head" in refusal()
    assert f"No Ray cluster answers at {ADDRESS}" in refusal(RAY_ADDRESS=ADDRESS)
    assert "RAY_ADDRESS is 'local'" in refusal(RAY_ADDRESS="local")
    cluster.add_node(1, "--num-cpus=2")
    assert "ask for 1 CPUs and 1 GPUs. It has 2 CPUs and 0 GPUs" in refusal("--gpus-per-worker", "1")

    for name, text in {"main.py": LAUNCH, "neighbour.py": "VALUE = 7", "words.txt": "sent"}.items():
        (cluster.home / name).write_text(text)
    script = cluster.start(sys.executable, "-u", "main.py")
    assert script.finish() == 1
    assert "got [(17, 'sent', '1'), (18, 'sent', '1')] False" in script.output
    assert "caught ZeroDivisionError: division by zero True" in script.output
    assert "for 2 CPUs and 0 GPUs on Ray, which has 0 CPUs and 0 GPUs free. Ask for less" in script.output

    for ending, said in {
        signal.SIGTERM: "stopped by SIGTERM",
        signal.SIGINT: "Interrupted",
        signal.SIGKILL: "",
    }.items():
        job = cluster.start(*ON_RAY, "act.py", "wait")
        job.hear("ready")
        cluster.kill(job, ending)
        assert job.finish() != 0 and said in job.output and "had not left" not in job.output
        wait_until_nothing_is_left(cluster)
