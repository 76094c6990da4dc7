"""Tells what kind of weights a path holds, by its contents, and opens it."""

import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from safetensors import safe_open

from paceline.checkpoint.dense_file import FLOATS, FileMatrix
from paceline.checkpoint.export import sparse_tables
from paceline.checkpoint.mapped import mapped_weights
from paceline.checkpoint.select import locate
from paceline.checkpoint.warm_start import hugging_face, tensorflow
from paceline.checkpoint.warm_start.keras_file import is_keras_file, open_keras_file
from paceline.checkpoint.warm_start.report import listing
from paceline.checkpoint.warm_start.source import WeightSource, by_own_name, in_memory
from paceline.errors import CheckpointError, UsageError
from paceline.storage.folder import Folder, Location, attempt
from paceline.storage.manifest import BEST, CHECKPOINTS, MANIFEST
from paceline.tensors.tables.rows import DenseRows, Rows, Spec

_KINDS = (
    "a Paceline run or checkpoint, a Hugging Face folder, a safetensors or Keras file, a PyTorch state dict "
    "or a TensorFlow checkpoint"
)


@contextmanager
def opened(path: Location, checkpoint: str | int, for_tables: bool = False) -> Iterator[WeightSource]:
    """The source at `path`. Its tensors may be mappings of its files, so use them before leaving."""
    place = Folder.at(path)
    with ExitStack() as stack:
        with attempt(f"read {place.url}", f"Check that it is {_KINDS}, and that it can be reached."):
            source = _open(place, checkpoint, for_tables, stack)
        yield source


def _open(place: Folder, checkpoint: str | int, for_tables: bool, stack: ExitStack) -> WeightSource:
    place.fs.invalidate_cache()
    is_file = place.fs.isfile(place.root)
    entries = {} if is_file else place.entries()
    if (CHECKPOINTS in entries or BEST in entries) and not tensorflow.prefixes(place):
        return _paceline(Folder.at(locate(place.url, checkpoint)), stack)
    if str(checkpoint).strip().lower() != "latest":
        raise UsageError(
            f"checkpoint={checkpoint!r} chooses among a run's checkpoints, but {place.url} is not the directory "
            "of a run that has saved. Leave it out, or give such a directory."
        )
    if MANIFEST in entries:
        return _paceline(place, stack)
    if found := tensorflow.locate(place):
        folder, prefix = found
        files = [name for name in folder.entries() if name == f"{prefix}.index" or name.startswith(f"{prefix}.data-")]
        return tensorflow.open_checkpoint(f"{folder.url}/{prefix}", _local(folder, files, stack) / prefix)
    folder = tensorflow.parent(place) if is_file else place

    def open_file(name: str) -> WeightSource:
        return _file((folder / name).url, _local(folder, [name], stack) / name, for_tables, stack)

    if entry := place.root.rpartition("/")[2] if is_file else hugging_face.entry_file(entries):
        is_alone = is_file and not entry.endswith(hugging_face.INDEX)
        return open_file(entry) if is_alone else hugging_face.open_folder(folder, entry, open_file)
    what = (
        f"{place.url} holds no checkpoint, only {listing(sorted(entries))}" if entries else f"{place.url} has nothing"
    )
    raise CheckpointError(f"Cannot warm start: {what}. Give the path of {_KINDS}.")


def _local(folder: Folder, names: list[str], stack: ExitStack) -> Path:
    """A local folder that has these files: the readers of all formats want a path."""
    if folder.is_local:
        return Path(folder.root or "/")
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for name in names:
        folder.fs.get_file(folder.path(name), str(scratch / name))
    return scratch


def _paceline(folder: Folder, stack: ExitStack) -> WeightSource:
    weights = mapped_weights(folder, stack)
    return in_memory(folder.url, {name: v for name, v in weights.items() if isinstance(v, torch.Tensor | Rows)})


def _safetensors(url: str, path: Path, for_tables: bool, stack: ExitStack) -> WeightSource:
    # The system refuses to map a file that is larger than its memory.
    file = stack.enter_context(safe_open(path, "pt", backend="pread" if for_tables else "mmap"))

    def in_pieces(key: str) -> torch.Tensor | Rows:
        part = file.get_slice(key)
        if len(part.get_shape()) == 2 and part.get_dtype() in FLOATS:
            return DenseRows(Spec(*part.get_shape()), FileMatrix(path, key, url))
        tensor: torch.Tensor = file.get_tensor(key)
        return tensor

    tables = sparse_tables(file, path, url)
    keys = [key for key in file.keys() if key.rpartition(".")[0] not in tables]  # noqa: SIM118
    return WeightSource(
        url,
        by_own_name([*keys, *tables]),
        lambda key: tables.get(key) or file.get_tensor(key),
        get_in_pieces=lambda key: tables.get(key) or in_pieces(key),
    )


def _file(url: str, path: Path, for_tables: bool, stack: ExitStack) -> WeightSource:
    with path.open("rb") as head:
        is_safetensors = head.read(9)[8:] == b"{"  # its JSON header follows a length of 8 bytes
    if is_safetensors:
        return _safetensors(url, path, for_tables, stack)
    if is_keras_file(path):
        return open_keras_file(url, path, stack)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except OSError:
        raise
    except Exception as error:
        # PyTorch's own message advises running the file's code.
        raise CheckpointError(
            f"{url} is neither a safetensors file nor a PyTorch file of weights alone ({type(error).__name__}). "
            "It may be damaged, or hold a whole model or other objects, which only code could restore. "
            "Save it again with torch.save(model.state_dict(), path)."
        ) from None
    if not isinstance(state, Mapping):
        raise CheckpointError(
            f"{url} holds a {type(state).__name__}, not a state dict. Use torch.save(model.state_dict(), path)."
        )
    return in_memory(url, state)
