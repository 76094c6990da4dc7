"""Hashes the code of the main script and of the user's own modules, without comments, docstrings or layout."""

import ast
import hashlib
import os
import sys
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import psutil

from paceline.protocol.program import EDITED, MAIN, ScriptCode

_MOST_BYTES = 2 << 20
"""Of source, about 50,000 lines. A library that is installed from its sources may have far more."""
_INSTALLED = {"site-packages", "dist-packages"}
_PACELINE = Path(__file__).resolve().parents[1]
_digests: dict[Path, tuple[str, int]] = {}
"""Each file's hash and size when it was first read. A later edit does not change what this process runs."""


def running_code() -> ScriptCode:
    """What this process has imported so far, the files beside the main script first."""
    modules = dict(_own_modules())
    folder = modules[MAIN][0].parent if MAIN in modules else Path(os.path.realpath(sys.path[0]))
    files, room = {}, _MOST_BYTES
    for name in sorted(modules, key=lambda name: (name != MAIN, not modules[name][0].is_relative_to(folder), name)):
        path, module = modules[name]
        if path not in _digests:
            _digests[path] = _read(path, module)
        digest, size = _digests[path]
        if digest:
            shown = path.relative_to(folder) if path.is_relative_to(folder) else Path(*path.parts[-2:])
            files[_text(name)] = (_text(str(shown)), digest)
        if (room := room - size) < 0:
            break
    return ScriptCode(files)


def _text(name: str) -> str:
    return name.encode(errors="replace").decode()


def _own_modules() -> Iterator[tuple[str, tuple[Path, ModuleType]]]:
    main = sys.modules.get(MAIN)
    for name, module in list(sys.modules.items()):
        # Not through getattr, which makes a lazy module import itself.
        is_module = issubclass(type(module), ModuleType) and (module is not main or name == MAIN)
        file = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
        if not isinstance(file, str) or name.startswith("torch."):  # Its compiler writes modules to a cache.
            continue
        if (file.endswith(".py") or name == MAIN) and (folder := _own_folder(os.path.dirname(file))):
            yield name, (folder / os.path.basename(file), module)


@cache
def _own_folder(name: str) -> Path | None:
    """None for a folder of Python, of Paceline or of an installed package."""
    if not _INSTALLED.isdisjoint(name.split(os.sep)):
        return None
    with suppress(OSError):  # The working folder may be gone.
        folder = Path(os.path.realpath(name))
        if not any(map(folder.is_relative_to, (_PACELINE, Path(sysconfig.get_path("stdlib")).resolve()))):
            return folder
    return None


def _read(path: Path, module: ModuleType) -> tuple[str, int]:
    """The hash is empty if there is nothing to read, as in a zip file."""
    try:
        source = path.read_bytes()
        # The process's start is known only to about a second.
        may_be_edited = path.stat().st_ctime > psutil.Process().create_time() - 2
    except (OSError, psutil.Error):
        return "", 0
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it loaded the file.
            tree = ast.parse(source)
            if may_be_edited and not _is_loaded(compile(source, path, "exec", dont_inherit=True), module):
                return EDITED, len(source)
    except (SyntaxError, ValueError, RecursionError):
        return EDITED, len(source)
    return _digest(tree), len(source)


def _digest(tree: ast.AST) -> str:
    """Unlike `ast.dump` it leaves out empty fields, which each release of Python adds to."""
    parts: list[str] = []
    pending: list[object] = [tree]
    while pending:
        item = pending.pop()
        if isinstance(item, ast.AST):
            parts.append(type(item).__name__)
            for field, value in ast.iter_fields(item):
                if value is not None and value != []:
                    parts.append(field)
                    pending.append(value)
            parts.append("")
        elif isinstance(item, list):
            kept = [each for each in item if not _is_docstring(each)]
            parts.append(str(len(kept)))
            pending += kept
        else:
            parts.append(ascii(item))
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _is_loaded(compiled: CodeType, module: ModuleType) -> bool:
    """Whether the module's functions, its methods and its running top level all come from that code."""
    names = object.__getattribute__(module, "__dict__")
    values = list(names.values())
    values += [member for value in values if issubclass(type(value), type) for member in vars(value).values()]
    live = [value.__code__ for value in values if type(value) is FunctionType]
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)  # noqa: SLF001
    live += [frame.f_code for frame, _ in traceback.walk_stack(innermost)]
    on_disk = set(map(_outline, _nested(compiled)))
    return all(_outline(code) in on_disk for code in live if code.co_filename == names["__file__"])


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _outline(code: CodeType) -> tuple[object, ...]:
    """All but its lines."""
    constants = tuple(_outline(value) if isinstance(value, CodeType) else value for value in code.co_consts)
    return code.co_code, code.co_names, constants
