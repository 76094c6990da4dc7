"""The user's code and small files, packed for nodes that share no disk with the driver."""

import os
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from paceline.errors import UsageError

MOST_BYTES = 100 << 20
_INSTALLED = ("site-packages", "dist-packages")


@dataclass(frozen=True)
class CodeBundle:
    """The driver's working directory and the files that tasks need. Each `TaskActor` gets a copy."""

    cwd: str
    files: Mapping[str, bytes]
    """By their absolute paths on the driver."""

    def is_here(self) -> bool:
        """Whether this machine has the same files at the same paths, as on a shared disk."""
        try:
            return os.path.isdir(self.cwd) and all(Path(path).read_bytes() == data for path, data in self.files.items())
        except OSError:
            return False

    def unpack(self, root: str) -> None:
        """Writes the files under `root` at their absolute paths, so that relative paths between them hold."""
        os.makedirs(root + self.cwd, exist_ok=True)
        for path, data in self.files.items():
            (copy := Path(root + path)).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)


def own_folders(import_paths: Iterable[str]) -> list[str]:
    """The import paths that hold the user's code. The others belong to Python, of which a node has its own."""
    library = Path(os.__file__).parent
    installed = [library, *map(Path, site.getsitepackages()), *([Path(sys.prefix)] * (sys.prefix != sys.base_prefix))]
    folders = dict.fromkeys(Path(os.path.abspath(path)) for path in import_paths)
    return [
        str(folder)
        for folder in folders
        if folder.is_dir() and not set(_INSTALLED) & set(folder.parts)
        if not any(folder.is_relative_to(root) for root in installed)
    ]


def pack(folders: Iterable[str], whole: Iterable[str]) -> CodeBundle:
    """Bundles the Python modules in `folders`, and every file in `whole`."""
    files: dict[str, bytes] = {}
    size = 0
    for path in (*(p for f in folders for p in _modules(f)), *(p for w in whole for p in _everything(w))):
        if path not in files and os.path.isfile(path):
            if (size := size + os.path.getsize(path)) > MOST_BYTES:
                raise UsageError(
                    f"The files for Ray's nodes pass {MOST_BYTES >> 20} MiB at {path}. "
                    "Send less, and keep data where the nodes can read it."
                )
            try:
                files[path] = Path(path).read_bytes()
            except OSError as error:
                raise UsageError(f"{path} cannot be sent to Ray's nodes: {error}. Make it readable.") from None
    return CodeBundle(os.getcwd(), files)


def _modules(root: str) -> Iterator[str]:
    for folder, inner, names in os.walk(root, followlinks=True):
        modules = [os.path.join(folder, name) for name in names if name.endswith(".py")]
        above = {os.path.realpath(parent) for parent in (Path(folder), *Path(folder).parents)}
        # A folder with no module is data or an environment, and may be huge. A link may lead back up.
        inner[:] = [
            name
            for name in inner
            if (modules or folder == root) and name.isidentifier()
            if os.path.realpath(os.path.join(folder, name)) not in above
        ]
        yield from modules


def _everything(path: str) -> Iterator[str]:
    yield (path := os.path.abspath(path))
    for folder, _, names in os.walk(path):
        yield from (os.path.join(folder, name) for name in names)
