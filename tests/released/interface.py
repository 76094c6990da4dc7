"""Describes the public interface as lines of text, and compares two descriptions.

To record a release, from the repository's root, with its commit in place of RELEASE:

    mkdir /tmp/release && git archive RELEASE | tar -x -C /tmp/release
    export PYTHONPATH=/tmp/release/src:tests
    .venv/bin/python -m released.interface record /tmp/release tests/released/interface.txt
"""

import ast
import inspect
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from torch import nn

from released import subjects

HEADER = """\
# The public interface of the last release, as interface.py recorded it. Each line is a promise.
# [X] is an instance, as subjects.py gets it. A default of ... has no literal form.
"""
UNDOCUMENTED = "  # not in the manual"
PROTOCOLS = ("__enter__", "__exit__", "__getitem__", "__iter__", "__len__")
# The manual shows these, but they are keys in a checkpoint.
NOT_NAMES = {"paceline.layout", "paceline.part.N", "paceline.table"}


def parse(lines):
    """Each line's name, and its signature or an empty string."""
    promises = (line.removesuffix(UNDOCUMENTED) for line in lines if line and line[0] != "#")
    matches = (re.fullmatch(r"(.*?\w)(\((?!\)[\[\]]).*\))?", line) for line in promises)
    return {match[1]: match[2] or "" for match in matches}


def broken_promises(released, present):
    """A sentence for each line of `released` that `present` does not keep."""
    now = parse(present)
    problems = []
    for name, signature in parse(released).items():
        if name not in now:
            problems.append(f"{name} is gone")
        elif bool(signature) != bool(now[name]):
            problems.append(f"{name} was {'a function' if signature else 'a value'}, and no longer is")
        elif signature:
            problems += [f"{name}: {change}" for change in _breaking_changes(signature, now[name])]
    return problems


def _breaking_changes(released, present):
    old, new = _parameters(released), _parameters(present)
    for name, (position, by_keyword, default) in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        new_position, new_by_keyword, new_default = new[name]
        if position is not None and new_position != position:
            yield f"{name} is no longer at position {position}"
        if by_keyword and not new_by_keyword:
            yield f"{name} can no longer be passed by keyword"
        if default is not None and new_default != default:
            yield f"the default of {name} was {default}, and is {new_default or 'gone'}"
    for name, (_, _, default) in new.items():
        if name not in old and name[0] != "*" and default is None:
            yield f"{name} is new and required"


def _parameters(signature):
    """For each name: its position, whether it goes by keyword, and its default's text. None where it has none."""
    given = ast.parse(f"def f{signature}: ...").body[0].args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    parameters = {}
    for index, (argument, default) in enumerate(zip(positional + given.kwonlyargs, defaults, strict=True)):
        position = index if argument in positional else None
        parameters[argument.arg] = (position, argument not in given.posonlyargs, default and ast.unparse(default))
    if given.vararg:
        parameters["*args"] = (len(positional), False, None)
    if given.kwarg:
        parameters["**kwargs"] = (None, False, None)
    return parameters


class _Text(str):
    __repr__ = str.__str__


def signature_of(function):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # An exception's constructor is built in.
        return "(*args)"
    for index, parameter in enumerate(parameters):
        default = parameter.default if parameter.default is parameter.empty else _literal(parameter.default)
        parameters[index] = parameter.replace(annotation=parameter.empty, default=default)
    return str(inspect.Signature(parameters))


def _literal(value):
    try:
        ast.literal_eval(repr(value))
    except (SyntaxError, ValueError):
        return _Text("...")
    return value


def exports():
    for module in subjects.MODULES:
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            yield label + (signature_of(value) if callable(value) else "")
            if isinstance(value, type):
                yield from (f"{label} derives from {base}" for base in _public_bases(value))
                for member in _own_members(value):
                    if isinstance(inspect.getattr_static(value, member), classmethod | staticmethod):
                        yield f"{label}.{member}{signature_of(getattr(value, member))}"


def _public_bases(kind):
    exported = {name for module in subjects.MODULES for name in module.__all__}
    for base in kind.__mro__[1:]:
        if base.__name__ in exported or base in (nn.Module, Exception, ValueError, UserWarning):
            yield base.__name__


def _own_members(kind):
    """Those that Paceline defines, and not those that it inherits from PyTorch or Python."""
    names = {name for base in kind.__mro__ if base.__module__.startswith("paceline") for name in vars(base)}
    return sorted(name for name in names if name[0] != "_" or name in PROTOCOLS)


def members(label, instance, released):
    """The released names are asked for one by one, since `__getattr__` lists nothing."""
    prefix = f"[{label}]."
    names = {*_own_members(type(instance)), *(name for name in getattr(instance, "__dict__", ()) if name[0] != "_")}
    if isinstance(instance, nn.Module):
        names |= dict(instance.named_parameters()).keys()
    names |= {name.removeprefix(prefix) for name in released if name.startswith(prefix)}
    for name in sorted(names):
        if isinstance(inspect.getattr_static(instance, name, None), property):
            yield prefix + name  # Some can be read only in a cluster.
        elif hasattr(type(instance) if name in PROTOCOLS else instance, name):
            value = getattr(instance, name)
            yield prefix + name + (signature_of(value) if inspect.isroutine(value) and name not in PROTOCOLS else "")


def commands():
    for command in re.findall(r"^  (\w[\w-]*)", _help().partition("Commands:")[2], re.MULTILINE):
        text = _help(command)
        yield f"$ paceline {command}"
        arguments = re.findall(r"[A-Z]+", text.partition("[OPTIONS]")[2].partition("\n")[0])
        yield from (f"$ paceline {command} has {name} as argument {n}" for n, name in enumerate(arguments, 1))
        for option in re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE):
            words = re.split(r",? (?:/ )?", option)
            value = "" if words[-1][0] == "-" else " VALUE"
            yield from (f"$ paceline {command} {word}{value}" for word in words if word[0] == "-")


def _help(*command):
    return subprocess.check_output([sys.executable, "-m", "paceline", *command, "--help"], text=True, timeout=60)


def manual_of(tree):
    paths = [tree / "README.md", *tree.glob("docs/**/*"), *tree.glob("examples/**/*")]
    return "\n".join(path.read_text() for path in paths if path.suffix in (".md", ".py", ".yaml"))


def marked(line, text):
    """Says so if the line is a member whose name the manual never shows as code."""
    member = re.match(r"\[.*?\]\.([a-z]\w*)(?:\(|$)", line)
    return line + UNDOCUMENTED if member and not re.search(rf"[`.]{member[1]}[`(.,)\s]|\b{member[1]}=", text) else line


def shown_in_manual(text):
    """The lines for the variables and dotted names that the manual shows."""
    dotted = set(re.findall(r"\bpaceline(?:\.[A-Za-z_]\w*)+", text)) - NOT_NAMES
    for module, names in re.findall(r"from (paceline[\w.]*) import (.+)", text):
        dotted |= {f"{module}.{name}" for name in re.findall(r"\w+", names)}
    variables = set(re.findall(r"PACELINE_[A-Z_]+", text))
    return [f"shown {name}" for name in sorted(dotted)] + [f"reads {name}" for name in sorted(variables)]


def shown_names(released):
    for line in released:
        if line.startswith("shown "):
            try:
                value = pkgutil.resolve_name(line.removeprefix("shown "))
            except (AttributeError, ImportError):
                continue
            yield line + (signature_of(value) if inspect.isroutine(value) else "")


def describe(released):
    """The present interface. `released` has the names that cannot be listed, only asked for."""
    lines = [*exports(), *shown_names(released), *commands()]
    lines += [line for name in sorted(subjects.variables_read()) if (line := f"reads {name}") in released]
    with tempfile.TemporaryDirectory() as folder:
        for label, instance in subjects.instances(Path(folder)):
            lines += members(label, instance, released)
    return lines


def main(action, source, target):
    """`record` takes a release's tree, and `describe` a file that `record` wrote."""
    if action == "record":
        manual = manual_of(Path(source))
        shown = shown_in_manual(manual)
        lines = [marked(line, manual) for line in describe(shown)]
        if missing := set(shown) - set(parse(lines)):
            sys.exit(f"The manual shows what was not found: {sorted(missing)}")
    else:
        lines = describe(parse(Path(source).read_text().splitlines()))
    Path(target).write_text(HEADER + "\n".join(lines) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
