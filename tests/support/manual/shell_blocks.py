"""An entry for each shell block. Its function takes every command, to run it or to say why it cannot."""

import re
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import paceline
from hosts import s3
from manual.entries import cannot_run, runs
from manual.pages import find
from manual.runners import INPUTS, LABELS, Net
from manual.script import assert_trained
from paceline.hooks import Checkpoint, Evaluate, KeepBest
from starting.tasks import SECRET

INSTALLS = "It needs a registry. test_installing.py installs the project."
_BENCHMARKS = "It needs the `bench` extra and a quiet machine."

cannot_run("clusters.md", "kubectl", "It needs Kubernetes. test_kubernetes.py runs the manifests' pods.")
cannot_run("clusters.md", "srun --ntasks", "It needs Slurm. test_schedulers.py starts one for these three ways.")
cannot_run("clusters.md", "mpirun -n", "It needs MPI. test_schedulers.py runs mpirun where there is one.")
cannot_run("running.md", "--join runs/net --servers", "It needs a job that waits. test_joining.py runs it beside one.")
cannot_run("benchmarks.md", "make bench", _BENCHMARKS)
cannot_run("benchmarks.md", "benchmarks link", _BENCHMARKS)


def assert_knows_digits(printed):
    (accuracy,) = re.findall(r"test accuracy (\S+)", printed)
    assert float(accuracy) > 0.9


def wait_for_file(path):
    return f"until [ -e {path} ]; do sleep 0.1; done"


@runs("README.md", "pip install .", slow=True)
def the_first_commands(shell):
    shell.leave_out("pip install", INSTALLS)
    shell.leave_out("TF_CONFIG=...", "It is a sketch. clusters.md has the whole command.")
    shell.leave_out("paceline check", "check.md has the same command.")
    shell.leave_out("make demo", "It installs the project. test_examples.py runs its job.")
    shell.leave_out("make test", "It is this suite.")
    for command in shell.rest():
        assert_trained(shell.run_afresh(command))


@runs("check.md", "paceline check", slow=True)
def checking(shell):
    assert "All ways agree" in shell.run(*shell.rest())


@runs("README.md", "--chaos kill", slow=True)
@runs("examples/README.md", "examples/digits.py", slow=True)
def the_digits(shell):
    for command in shell.rest():
        assert_knows_digits(shell.run(command))


@runs("clusters.md", "export PACELINE_SECRET")
@runs("security.md", "export PACELINE_SECRET")
@runs("security.md", "export PACELINE_ENCRYPTION")
def settings_are_accepted(shell):
    show = "from paceline.settings import *; print(len(read_secret()), Settings.read().encryption)"
    printed = shell.run("\n".join([*shell.rest(), f"python -c '{show}'"]))
    assert printed == ("64 on\n" if "SECRET" in shell.block.text else "0 off\n")


@runs("clusters.md", "for type in ps worker chief", slow=True)
@runs("clusters.md", "--job_name=ps", slow=True)
def tasks_started_by_hand(shell):
    shell.use_hosts("node1")
    assert_knows_digits(shell.run("\n".join(shell.rest())))


@runs("clusters.md", "torchrun --nnodes", slow=True)
def torchrun(shell):
    shell.use_hosts("node1", "node2")
    first = shell.take("--node-rank 0")
    other = shell.start(first.replace("--node-rank 0", "--node-rank 1"), host=1, **SECRET)
    assert_trained(shell.run(first, **SECRET) + other.finish(), "allreduce")
    for command in shell.rest():
        assert_trained(shell.run_afresh(command), "sync" if "SERVERS" in command else "allreduce")


@runs("embeddings.md", "examples/ratings.py", slow=True)
def tables(shell):
    assert float(re.search(r"RMSE (\S+) stars", shell.run(shell.take("ratings.py")))[1]) < 0.95
    assert float(re.search(r"test AUC (\S+)", shell.run(shell.take("clicks.py")))[1]) > 0.7
    shell.leave_out("daily.py", "test_table_examples.py runs two days of it.")


@runs("estimator.md", "examples/estimator.py", slow=True)
def an_estimator(shell):
    for command in shell.rest():
        assert int(re.search(r"is right on (\d+)", shell.run_afresh(command))[1]) >= 340


@runs("keras.md", "KERAS_BACKEND", slow=True)
def keras_fit(shell):
    Path("train.py").write_text(find("keras.md", "load_digits").text)
    for command in shell.rest():
        assert "val_accuracy" in shell.run_afresh(command)
        Path("digits.keras").unlink()


@runs("ray.md", "paceline.launch", slow=True)
def launch_on_ray(shell):
    """A Python block, but Ray listens widely, so it runs in a shell on a host of its own."""
    shell.rest()
    setup = [command for command in find("ray.md", "ray start").commands if command.startswith("ray ")]
    function = find("running.md", "paceline.launch").text.rpartition("weights =")[0]
    Path("train.py").write_text(f"import paceline, torch\n{function}{shell.block.text}print(len(results), 'results')")
    assert "2 results" in _on_ray(shell, "\n".join([*setup, "python train.py"]))


@runs("ray.md", "ray start", slow=True)
def run_on_ray(shell):
    shell.leave_out("pip install", INSTALLS)
    assert_trained(_on_ray(shell, "\n".join(shell.rest())), "allreduce")


def _on_ray(shell, text):
    """Ray's sockets need a short path, so the host gets a /dev/shm of its own for them."""
    shell.use_hosts("node1")
    quiet = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_TMPDIR": "/dev/shm", "RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}
    quiet["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = 0  # Or it would seek its address by a route to the outside.
    return shell.start(f"mount -t tmpfs none /dev/shm\n{text}", **quiet).finish()


@runs("running.md", "--watch", slow=True)
def running_joining_and_watching(shell):
    join, watch = shell.take("--join"), shell.take("--watch")
    job = shell.start(shell.take("--lr 0.1"), HOLD=10).wait_for("strategy allreduce")
    guest = shell.start(f"{wait_for_file('runs/net/run.json')}; {join}").wait_for("imported")
    watcher = shell.start(watch)
    shell.release()
    assert_trained(job.finish() + guest.finish(), "allreduce")
    assert "as worker 4, 5" in guest.log and "finished at step 60" in watcher.finish()
    for command in shell.rest():
        assert_trained(shell.run_afresh(command))


@runs("running.md", "--listen 10.0.0.1", slow=True)
def adding_a_machine(shell):
    shell.use_hosts("node1", "node2")
    job = shell.start(shell.take("--listen"), HOLD=10, **SECRET).wait_for("strategy allreduce")
    guest = shell.start(command := shell.take("paceline run --join"), host=1, **SECRET).wait_for("imported")
    shell.release()
    assert_trained(job.finish() + guest.finish(), "allreduce")
    assert " ".join(command.split()[:4]) in job.log


@runs("running.md", "--chaos kill", slow=True)
def chaos(shell):
    job = shell.start(shell.take("step=40"), HOLD=45).wait_for("chaos: killed")
    shell.release()
    assert_trained(job.finish())
    for command in shell.rest():
        assert_trained(shell.run_afresh(command))


@runs("running.md", "paceline serve", slow=True)
def a_bare_server(shell):
    shell.use_hosts("node1")
    assert_trained(shell.run("\n".join(shell.rest())), "sync")


@runs("storage.md", "s3://runs/digits", slow=True)
def on_s3(shell):
    shell.leave_out("pip install", INSTALLS)
    with s3.bucket("runs"):
        assert_knows_digits(printed := shell.run("\n".join(shell.rest())))
    assert "finished at step" in printed


def run_with_a_best():
    model, data = Net(), (INPUTS, LABELS)
    hooks = [Checkpoint(every_steps=2), Evaluate(data, 600, every_steps=3), KeepBest("-loss")]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with paceline.Session(model, optimizer, F.cross_entropy, directory="runs/net", hooks=hooks) as session:
        for batch in session.batches(data, 150):
            session.step(*batch)


@runs("warm-start.md", "paceline checkpoints")
def listing_checkpoints(shell):
    run_with_a_best()
    printed, shown = shell.run(*shell.rest()).splitlines(), shell.block.text.splitlines()
    assert printed[0].split() == shown[1].split() and printed[-1] == shown[-1]
    assert "latest" in printed[1] and "best of eval by -loss" in printed[3]


@runs("warm-start.md", "paceline export")
def exporting(shell):
    run_with_a_best()
    shell.run(*shell.rest())
    assert_close(safetensors.torch.load_file("net.safetensors"), paceline.load_weights("runs/net/best/eval"))


@runs("report.md", "paceline report")
def reporting(shell):
    run_with_a_best()
    shell.run("\n".join(shell.rest()))
    assert "<svg" in Path("net-report.html").read_text()


@runs("examples/README.md", "--layout pipelined", slow=True)
def resnet_in_three_layouts(shell):
    shell.leave_out("--layout replicated", "test_examples.py runs it, and checks that it learns.")
    shell.leave_out("--layout split", "test_examples.py runs it, and checks what travels.")
    printed = shell.run(shell.take("--layout pipelined"))
    assert "stage 1  [worker 1]" in printed
