"""The README and the manual stay true: their code runs, their links lead somewhere, and what they name exists.

A new block needs an entry in manual/python_blocks.py or manual/shell_blocks.py. Name its page, and some text that
only it has there:

    @runs("hooks.md", "EarlyStopping(")
    def stopping(python):
        python({"10_000": "20"}, valid=...)  # smaller numbers, and names beyond those in manual/runners.py
        assert python["session"].global_step < 20

    @runs("running.md", "--workers 4", slow=True)
    def four_workers(shell):
        for command in shell.rest():
            assert_trained(shell.run_afresh(command))

    cannot_run("clusters.md", "kubectl", "It needs Kubernetes.")
"""

import ast
import builtins
import inspect
import pkgutil
import re
import shlex
from itertools import takewhile
from urllib.parse import unquote, urlsplit

import pytest
import torch
import typer

import paceline
import paceline.cli
from manual import python_blocks, shell_blocks  # noqa: F401
from manual.entries import ENTRIES
from manual.pages import PAGES, ROOT
from manual.runners import Python, Shell
from paceline.settings import Settings
from starting.tasks import Tasks

each_page = pytest.mark.parametrize("page", PAGES, ids=str)
COMMANDS = typer.main.get_command(paceline.cli.app).commands
PUBLIC = {name: getattr(home, name) for home in (paceline, paceline.hooks) for name in home.__all__}
OTHERS_FLAGS = {
    *("--ps_hosts", "--worker_hosts", "--job_name", "--task_index", "--name"),  # TensorFlow's scripts
    *("--workerHosts", "--ps-hosts", "--ps_host", "--chief_hosts", "--master_hosts", "--evaluator_hosts"),
    *("--task_id", "--task", "--rank", "--ps"),
    *("--standalone", "--nproc-per-node", "--nnodes", "--master-addr", "--node-rank", "--rdzv-id"),  # torchrun
    "--bind-to",  # mpirun
    *(
        "--ntasks",
        "--pty",
        "--cpus-per-task",
        "--head",
        "--generate",
        "--from-file",
        "--logdir",
    ),  # Slurm, Ray, kubectl, TensorBoard
}
KEYS_IN_FILES = {"paceline.pieces", "paceline.layout", "paceline.table", "paceline.part.N"}
TENSORFLOWS_ERRORS = {"AbortedError", "OutOfRangeError", "UnavailableError"}


@pytest.fixture
def python(entry):
    yield (runner := Python(entry.block))
    runner.assert_all_ran()


@pytest.fixture
def shell(entry, tmp_path):
    with Tasks(tmp_path) as tasks:
        yield (runner := Shell(entry.block, tasks))
    runner.assert_all_ran()


@pytest.fixture
def keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    keras.utils.set_random_seed(0)
    return keras


def case(entry):
    marks = [*getattr(entry.function, "pytestmark", ()), *[pytest.mark.slow.mark] * entry.slow]
    return pytest.param(entry, id=f"{entry.page}-{entry.function.__name__}", marks=marks)


@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("error::paceline.PacelineWarning")
@pytest.mark.parametrize("entry", [case(entry) for entry in ENTRIES if entry.function])
def test_a_block_does_what_its_page_says(entry, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    entry.function(*map(request.getfixturevalue, inspect.signature(entry.function).parameters))


def test_every_block_is_run_or_has_its_reason():
    entered = {entry.block for entry in ENTRIES}
    blocks = [block for page in PAGES for block in page.blocks]
    assert [str(block) for block in blocks if block not in entered] == [], "This file's first lines say what to add."
    for block in blocks:
        if block.language == "python":
            ast.parse(block.text)


@each_page
def test_links_lead_to_files_and_headings(page):
    anchors, broken = {each.path: each.anchors for each in PAGES}, []
    for link in page.links:
        if not (url := urlsplit(link)).scheme:
            target = (page.path.parent / unquote(url.path)).resolve() if url.path else page.path
            if not target.exists() or (url.fragment and url.fragment not in anchors.get(target, ())):
                broken.append(link)
    assert broken == []


def test_the_readme_leads_to_the_index_and_the_index_to_every_page():
    pages = {page.path: page for page in PAGES}
    readme, index = ROOT / "README.md", ROOT / "docs/README.md"

    def linked_from(path):
        return {(path.parent / urlsplit(link).path).resolve() for link in pages[path].links}

    assert index in linked_from(readme)
    assert set(pages) - {index} - linked_from(index) == set()


def code_of(page):
    """Its spans, its commands, and the Python that is meant for Paceline."""
    foreign = [entry.block for entry in ENTRIES if entry.page == page.name and entry.reason]
    return [
        *page.spans,
        *(command for block in page.blocks if block.language == "sh" for command in block.commands),
        *(b.text for b in page.blocks if b.language == "python" and (b not in foreign or "paceline" in b.text)),
    ]


def mentions(page, pattern):
    return {found for code in code_of(page) for found in re.findall(pattern, code)}


def flags_of(command):
    return {flag for option in command.params for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-"}


def text_of(*patterns):
    return "\n".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))


@each_page
def test_commands_and_their_flags_exist(page):
    for name, rest in mentions(page, r"(?<![\w/.-])(?<!generic )paceline +([a-z]+)\b([^#;&|\n]*)"):
        assert name in COMMANDS
        own = takewhile(lambda word: not word.endswith(".py"), shlex.split(re.sub(r"[][]", " ", rest)))
        assert {word.partition("=")[0] for word in own if word.startswith("--")} <= flags_of(COMMANDS[name]) | {
            "--help"
        }
    scripts = re.findall(r'"(--[\w-]+)"', text_of("examples/*.py", "benchmarks/*.py", "tests/support/*/soak.py"))
    known = {"--help", "--lr", *OTHERS_FLAGS, *scripts}.union(*map(flags_of, COMMANDS.values()))
    assert mentions(page, r"(?<![\w-])--[a-z][\w-]*") - known == set()
    targets = re.findall(r"^([\w-]+):", text_of("Makefile"), re.MULTILINE)
    assert mentions(page, r"^make ([\w-]+)") - set(targets) == set()


@pytest.fixture(scope="module")
def variables():
    settings = {f"PACELINE_{name.upper()}" for name in Settings.__struct_fields__}
    return settings | set(re.findall(r'"(PACELINE_\w+)"', text_of("src/**/*.py")))


@pytest.fixture(scope="module")
def members():
    with paceline.Session(torch.nn.Linear(1, 1)) as session:
        return {*dir(session), "keras_model"}


@each_page
def test_names_variables_and_files_exist(page, variables, members):
    for name in mentions(page, r"(?<![\w/])paceline(?:\.\w+)+") - KEYS_IN_FILES:
        pkgutil.resolve_name(name)
    assert mentions(page, r"(?<![\w./])session\.(\w+)") - members == set()
    errors = {*PUBLIC, *dir(builtins), *TENSORFLOWS_ERRORS}
    assert mentions(page, r"\b[A-Z]\w+(?:Error|Warning)\b(?!\()") - errors == set()
    assert mentions(page, r"PACELINE_[A-Z_]*[A-Z]\b") - variables == set()
    paths = mentions(page, r"(?<![\w/])(?:tests|examples|benchmarks|docs|src)/[\w./-]+\.\w+")
    assert [path for path in paths if not (ROOT / path).exists()] == []


def callables_of(page):
    """By the name under which the page would call them. A bare method is one of the class that the page is about."""
    found = {name: value for name, value in PUBLIC.items() if callable(value)}
    found["distribute"] = paceline.keras.distribute
    if page.name == "keras.md":
        del found["Embedding"]  # There it is the Keras layer, which takes any keyword.
    owner = {"session.md": paceline.Session, "estimator.md": paceline.Estimator, "hooks.md": paceline.Hook}
    for prefix, kind in (("session.", paceline.Session), ("", owner.get(page.name))):
        found |= {prefix + name: method for name, method in inspect.getmembers(kind, inspect.isfunction)}
    return found


@each_page
def test_the_arguments_that_a_page_shows_exist(page):
    known, unknown = callables_of(page), []
    for name, inside in mentions(page, r"(?<![\w.])(?:paceline\.(?:hooks\.|keras\.)?)?((?:session\.)?\w+)\(([^()]*)\)"):
        parameters = inspect.signature(known[name]).parameters if name in known else None
        if parameters and not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
            keywords = re.findall(r"(?:^|,)\s*(\w+)=", inside)
            keywords += re.findall(r", (\w+)(?=,|$)", inside.partition("*")[2])
            unknown += [f"{name}({keyword}=)" for keyword in keywords if keyword not in parameters]
    assert unknown == []


def test_every_public_name_command_and_flag_is_on_some_page():
    code = "\n".join(code for page in PAGES for code in code_of(page))
    names = {*PUBLIC, *(f"paceline {name}" for name in COMMANDS)}.union(*map(flags_of, COMMANDS.values()))
    assert {name for name in names if name not in code and name.replace("--", "--no-") not in code} == set()
