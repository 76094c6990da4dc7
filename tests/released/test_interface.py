"""A script or a command line that was written for the last release still finds every name that it used."""

import subprocess
import sys
from pathlib import Path

import pytest

from released.interface import broken_promises, members

RELEASED = Path(__file__).with_name("interface.txt")


def test_the_interface_keeps_every_promise_of_the_release(tmp_path, monkeypatch):
    present = tmp_path / "interface.txt"
    monkeypatch.setenv("PYTHONPATH", str(RELEASED.parents[1]), prepend=":")
    # In a process of its own, since it chooses a backend for Keras.
    subprocess.run([sys.executable, "-m", "released.interface", "describe", RELEASED, present], check=True, timeout=120)
    problems = broken_promises(RELEASED.read_text().splitlines(), present.read_text().splitlines())
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("present", "problem"),
    [
        ("f(a, b=1, *, c=None)", None),
        ("f(a=0, b=1, c=None, *more, d=2, **options)", None),
        ("g(a, b=1, *, c=None)", "f is gone"),
        ("f", "f was a function, and no longer is"),
        ("f(a, b=1)", "f: c is gone"),
        ("f(a, d=0, b=1, *, c=None)", "f: b is no longer at position 1"),
        ("f(a, *, b=1, c=None)", "f: b is no longer at position 1"),
        ("f(a, /, b=1, *, c=None)", "f: a can no longer be passed by keyword"),
        ("f(a, b=2, *, c=None)", "f: the default of b was 1, and is 2"),
        ("f(a, b=1, *, c)", "f: the default of c was None, and is gone"),
        ("f(a, b=1, *, c=None, d)", "f: d is new and required"),
    ],
)
def test_only_a_change_that_could_break_a_caller_is_named(present, problem):
    assert broken_promises(["f(a, b=1, *, c=None)"], [present]) == ([problem] if problem else [])


def test_a_wrapper_has_the_members_that_it_delegates_but_not_their_protocols():
    class Inner:
        def save(self, path=None): ...

        def __enter__(self): ...

    class Wrapper:
        def __getattr__(self, name):
            return getattr(Inner(), name)

    released = ["[job].save", "[job].load", "[job].__enter__"]
    assert list(members("job", Wrapper(), released)) == ["[job].save(path=None)"]
