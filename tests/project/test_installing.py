"""The wheel and the git URL install outside the checkout, and run with nothing but the declared dependencies.

Those are linked from this environment, so that nothing is downloaded and nothing else can be imported.
"""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from manual import script
from manual.pages import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--quiet", "--no-index", "--no-build-isolation", "--no-cache-dir"]
WITHOUT_EXTRAS = f"""
import sys, torch, paceline

uses = {{
    "keras": lambda: paceline.keras.distribute(None),
    "ray": lambda: paceline.launch(print, on="ray"),
    "s3": lambda: paceline.Session(net, torch.optim.SGD(net.parameters(), 0.1), directory="s3://runs/net"),
    "tensorflow": lambda: paceline.WarmStart({str(ROOT / "tests/support/data/tf1-checkpoint")!r}).apply(net),
}}
net = torch.nn.Linear(1, 1)
for extra, use in uses.items():
    try:
        use()
    except paceline.PacelineError as error:
        print(extra, error)
"""
EVERY_MODULE = """
import importlib, importlib.util, pkgutil, paceline

for name in ("keras", "ray", "s3fs", "tensorflow", "jax", "sklearn", "pytest", "matplotlib"):
    assert importlib.util.find_spec(name) is None, name
for module in pkgutil.walk_packages(paceline.__path__, "paceline."):
    of_extras = ("keras.", "launcher.on_ray.", "transformers", "accelerate", "lightning", "adapters.one_process")
    if not module.name.removeprefix("paceline.").startswith(of_extras):
        importlib.import_module(module.name)
print(paceline.__file__)
"""


def needed_by(requirements):
    """The installed distributions that these requirements lead to, without any extra that they do not name."""
    found, seen, left = {}, set(), [(Requirement(text), "") for text in requirements]
    while left:
        requirement, asked_for = left.pop()
        if requirement.marker is None or requirement.marker.evaluate({"extra": asked_for}):
            name = canonicalize_name(requirement.name)
            found[name] = metadata.distribution(name)
            for extra in {"", *requirement.extras} - {extra for other, extra in seen if other == name}:
                seen.add((name, extra))
                left += [(Requirement(text), extra) for text in found[name].requires or ()]
    return found.values()


def link(distributions, folder):
    """A package as a whole, but a namespace such as `google` part by part, since others have parts in it too."""
    for distribution in distributions:
        home, packages = (
            Path(distribution.locate_file("")),
            {f.parent for f in distribution.files if f.stem == "__init__"},
        )
        for file in distribution.files:
            part = next((parent for parent in reversed(file.parents) if parent in packages), file)
            if file.parts[0] not in ("..", "__pycache__") and not (folder / part).is_symlink():
                (folder / part).parent.mkdir(parents=True, exist_ok=True)
                (folder / part).symlink_to(home / part)


def run(*command, cwd=None, **environ):
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=inherited | environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`venv` has the dependencies. `builder` has the build backend, which only pip is shown."""
    home = tmp_path_factory.mktemp("installing")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    venv.create(home / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home / "venv"}))
    link(needed_by(project["project"]["dependencies"]), packages)
    link(needed_by(project["build-system"]["requires"]), home / "builder")
    return home


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, home):
    """The environment's folder of commands. The git URL gives what is committed."""
    source, pip = f"git+{ROOT.as_uri()}", [*PIP, "--python", home / "venv/bin/python"]
    if request.param == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--no-deps", "--wheel-dir", home, ROOT)
        (source,) = home.glob("paceline-*.whl")
    run(*pip, "install", *OFFLINE, source, PYTHONPATH=str(home / "builder"))
    yield home / "venv/bin"
    run(*pip, "uninstall", "--yes", "paceline")


def test_it_is_whole_and_imports_only_what_it_declares(installed, tmp_path):
    package = Path(run(installed / "python", "-c", EVERY_MODULE, cwd=tmp_path).strip()).parent
    assert package.is_relative_to(installed.parent)
    committed = run("git", "ls-tree", "-r", "--name-only", "HEAD", ".", cwd=ROOT / "src/paceline").split()
    assert "py.typed" in committed and [name for name in committed if not (package / name).exists()] == []


def test_the_readmes_loop_runs_alone(installed, tmp_path):
    (tmp_path / "train.py").write_text(script.text())
    script.assert_trained(run(installed / "python", "train.py", cwd=tmp_path))


def test_the_readmes_loop_runs_on_two_workers_and_a_server_and_the_commands_read_its_run(installed, tmp_path):
    def paceline(*arguments):
        return run(installed / "paceline", *arguments, cwd=tmp_path)

    (tmp_path / "train.py").write_text(script.text())
    script.assert_trained(paceline("run", "--workers", 2, "--servers", 1, "--max-restarts", 0, "train.py"), "sync")
    assert "finished at step 60" in paceline("status", "runs/net")
    assert "Every file matches" in paceline("checkpoints", "runs/net", "--verify")
    paceline("export", "runs/net", "net.safetensors")
    assert (tmp_path / "net.safetensors").exists()


def test_a_missing_extra_names_its_install_command(installed, tmp_path):
    said = dict(
        line.split(" ", 1) for line in run(installed / "python", "-c", WITHOUT_EXTRAS, cwd=tmp_path).splitlines()
    )
    (distribution,) = metadata.distributions(name="paceline", path=list(map(str, installed.parent.glob("lib/*/*"))))
    assert list(said) == ["keras", "ray", "s3", "tensorflow"]
    for extra, message in said.items():
        assert f'pip install ".[{extra}]"' in message
        assert extra in distribution.metadata.get_all("Provides-Extra")
