"""Writes one writer's pieces as safetensors files, and puts the tensors together from those of all writers."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
import torch
import xxhash
from torch import Tensor

from paceline.checkpoint.checksum import check, compare, reading
from paceline.checkpoint.dense_file import Draft, store_file
from paceline.checkpoint.frozen import FrozenWriter, in_groups, split
from paceline.checkpoint.lazy_tensor import LazyTensor, Stored
from paceline.checkpoint.pieces import TAG, Bounds, Part, Piece, flaw_in, is_reference, map_values
from paceline.storage.folder import Folder, Location, sync
from paceline.storage.manifest import Damaged, File, piece_name
from paceline.tensors import tree
from paceline.tensors.entry import dtype_name, dtype_named

SMALL = 1 << 16
"""Up to so many bytes a tensor is read at once, even for a model that is larger than memory."""


class _Header(msgspec.Struct, omit_defaults=True):
    """What a file says of one of its pieces."""

    dtype: str
    shape: list[int]
    box: Bounds
    sparse: int = 0
    """How many sparse dimensions the tensor has. It is stored dense."""


def write_part(
    part: Part, name: str, folder: Folder, frozen: Collection[str], frozen_writer: FrozenWriter, run: Location
) -> dict[str, File]:
    """Writes straight from the pieces' memory. Files of `frozen` weights are shared with the checkpoints of `run`."""

    def drafts(kind: str, groups: list[dict[str, Tensor]], pieces: dict[str, Piece]) -> dict[str, Draft]:
        return {piece_name(kind, name, number): _draft(group, pieces) for number, group in enumerate(groups)}

    changing, unchanging = split({key: _storable(piece.values) for key, piece in part.weights.items()}, frozen)
    state = {key: _storable(piece.values) for key, piece in part.state.items()}
    own = drafts("weights", in_groups(changing), part.weights) | drafts("state", in_groups(state), part.state)
    folder.create()
    files = {file: store_file(draft, folder, file) for file, draft in own.items()}
    files |= frozen_writer.write(drafts("frozen", unchanging, part.weights), folder, run)
    if folder.is_local:
        sync(folder.root)
    return files


def read_tensors(folder: Folder, files: Mapping[str, File], maps: bool) -> dict[str, Tensor]:
    """The whole tensors, by key. With `maps` the large ones are `LazyTensor`s. Every file is verified now."""
    headers: dict[str, _Header] = {}
    boxes: dict[str, list[Bounds]] = {}
    stored: dict[str, list[Stored]] = {}
    tensors: dict[str, Tensor] = {}
    for name, file in files.items():
        try:
            for key, header, read in _pieces_in(folder, name, file, maps):
                first = headers.setdefault(key, header)
                if (first.dtype, first.shape) != (header.dtype, header.shape):
                    raise ValueError(f"other files have another type or shape for {key}")
                boxes.setdefault(key, []).append(header.box)
                if key not in tensors:
                    dtype = dtype_named(header.dtype)
                    if maps and not header.sparse and torch.Size(header.shape).numel() * dtype.itemsize > SMALL:
                        tensors[key] = LazyTensor.of(header.shape, dtype, stored.setdefault(key, []))
                    else:
                        tensors[key] = torch.empty(header.shape, dtype=dtype, device="cpu")
                if key in stored:
                    stored[key].append((header.box, read))
                else:
                    tensors[key][tuple(slice(*axis) for axis in header.box)] = read()
        except (KeyError, TypeError, ValueError, RuntimeError, msgspec.DecodeError) as error:
            raise Damaged(f"{folder.url}/{name}", f"it cannot be decoded ({error!r})") from error
    for key, header in headers.items():
        if flaw := flaw_in(header.shape, boxes[key]):
            raise Damaged(folder.url, f"the pieces of {key} {flaw}")
        if header.sparse:
            tensors[key] = tensors[key].to_sparse(header.sparse)
    return tensors


def resolved(value: Any, tensors: Mapping[str, Tensor], folder: Folder) -> Any:
    """Nested `value` with `tensors` in the place of the references to them."""

    def resolve(item: Any, _: str) -> Any:
        if is_reference(item) and item[TAG] not in tensors:
            raise Damaged(folder.url, f"the pieces of {item[TAG]} are missing")
        return tensors[item[TAG]] if is_reference(item) else item

    return map_values(value, resolve)


def _storable(values: Tensor) -> Tensor:
    """A dtype that safetensors lacks is stored as its bytes."""
    dense = tree.packed(values.to_dense())
    return dense if tree.is_flat(dense) else tree.bytes_of(dense)


def _draft(tensors: dict[str, Tensor], pieces: dict[str, Piece]) -> Draft:
    def header(piece: Piece) -> _Header:
        sparse = piece.values.sparse_dim() if piece.values.is_sparse else 0
        return _Header(dtype_name(piece.values.dtype), list(piece.shape), piece.bounds, sparse)

    return Draft(tensors, {TAG: msgspec.json.encode({key: header(pieces[key]) for key in tensors}).decode()})


def _pieces_in(
    folder: Folder, name: str, file: File, maps: bool
) -> Iterator[tuple[str, _Header, Callable[[], Tensor]]]:
    """The library reads only from a local file or from all of a file's bytes, so this parses the header itself."""
    fetch = _open(folder, name, file, maps)
    origin = 8 + int.from_bytes(fetch(0, 8).numpy().tobytes(), "little")
    entries = json.loads(fetch(8, origin).numpy().tobytes())

    def read(start: int, stop: int, dtype: torch.dtype, size: list[int]) -> Tensor:
        if start == stop:
            return torch.empty(size, dtype=dtype, device="cpu")
        data = fetch(origin + start, origin + stop)
        return (data.clone() if data.data_ptr() % dtype.itemsize else data).view(dtype).view(size)

    for key, header in msgspec.json.decode(entries["__metadata__"][TAG], type=dict[str, _Header]).items():
        start, stop = entries[key]["data_offsets"]
        dtype, size = dtype_named(header.dtype), [b - a for a, b in header.box]
        if len(size) != len(header.shape) or stop - start != torch.Size(size).numel() * dtype.itemsize:
            raise ValueError(f"the values of {key} do not fill their box")
        yield key, header, partial(read, start, stop, dtype, size)


def _open(folder: Folder, name: str, file: File, maps: bool) -> Callable[[int, int], Tensor]:
    """Verifies the file, and gives what reads a range of its bytes. A mapping outlasts the file's deletion."""
    path = folder.path(name)

    def download(start: int, stop: int) -> Tensor:
        with reading(folder, name):
            return torch.frombuffer(bytearray(folder.fs.cat_file(path, start=start, end=stop)), dtype=torch.uint8)

    if folder.is_local or maps:
        check(folder, name, file)
    if not folder.is_local and maps:
        return download
    with reading(folder, name):
        if folder.is_local:
            data = torch.from_file(path, False, file.size, dtype=torch.uint8, device="cpu")
        else:
            whole = bytearray(folder.fs.cat_file(path))
            compare(folder, name, File(len(whole), xxhash.xxh3_128_hexdigest(whole)), file)
            data = torch.frombuffer(whole, dtype=torch.uint8)
    return lambda start, stop: data[start:stop]
