"""The manifest: the small file that describes a checkpoint, and whose presence makes it one."""

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec
import xxhash
from msgspec import Meta
from msgspec.structs import replace

from paceline.errors import CheckpointError
from paceline.storage.folder import Folder, attempt

VERSION = 4
"""The newest format. A checkpoint has the oldest that can hold it, so that older releases read what they can."""
MAX_BYTES = 16 * 2**20

CHECKPOINTS = "checkpoints"
BEST = "best"
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
STATE_TENSORS = "state.safetensors"
STATE = "state.msgpack"
FILES = (WEIGHTS, STATE_TENSORS, STATE)
_TABLE_FILE = re.compile(r"table-[0-9]{1,9}-[0-9]{1,9}-[0-9]{1,9}\.safetensors")
_FROZEN_FILE = re.compile(r"frozen-[0-9]{1,9}\.safetensors")
_PIECE_FILE = re.compile(r"(weights|frozen|state)-[\w.-]{1,64}-[0-9]{1,9}\.safetensors", re.ASCII)

_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Name = Annotated[str, Meta(pattern=r"\A\w[\w.-]{0,127}\Z")]


class Damaged(CheckpointError):
    """A checkpoint's bytes are not those that were written, so an older checkpoint is the best there is."""

    def __init__(self, file: str, cause: str) -> None:
        super().__init__(file, cause)
        self.finding = f"{file} is damaged: {cause}"

    def __str__(self) -> str:
        return f"{self.finding}. Use another checkpoint, or restore this one from a copy."


class File(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The size and the checksum of one of a checkpoint's files."""

    size: _Count
    checksum: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    """XXH3-128, in hexadecimal."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The contents of `manifest.json`. The worker that saves makes it, and `Archive.publish` writes it."""

    version: _Count = 1
    name: _Name
    """The name of the checkpoint's folder."""
    step: _Count
    sequence: _Count = 0
    """Its position in the order of publishing, from 1; 0 until it is published."""
    time: Annotated[float, Meta(ge=0, le=1e11)]
    """When it was written, in seconds since 1970."""
    anchor: bool = False
    """Whether it is an automatic recovery point, kept only until the next checkpoint."""
    files: dict[str, File]
    aliases: dict[str, str] = {}
    """For each tied weight that is not stored, the name under which it is."""
    scores: dict[str, float] = {}
    """For a best checkpoint: those of its evaluation's scores that are finite numbers."""
    ranked_by: str = ""
    """For a best checkpoint: the rule behind `rank`. Ranks compare only under one rule."""
    rank: tuple[float, ...] = ()
    """For a best checkpoint: higher wins, and later elements break ties."""
    follows: list[_Name] | msgspec.UnsetType = msgspec.UNSET
    """For a delta: the whole checkpoint and the deltas that came before it, in order. They lie beside it."""
    checksum: str = ""
    """A checksum of the other fields. `encode` sets it."""


class _Versioned(msgspec.Struct):
    """The one field that is read from a manifest of any version."""

    version: _Count


def new_name(step: int) -> str:
    """A name for a new checkpoint's folder, with a random part so that two saves of one step differ."""
    return f"step-{step:08d}-{secrets.token_hex(4)}"


def is_generated(name: str) -> bool:
    """Whether `new_name` could have given this name."""
    return re.fullmatch(r"step-\d{8,}-[0-9a-f]{8}", name) is not None


def step_in(name: str) -> int:
    """The step in a name that `new_name` gave."""
    return int(name.split("-")[1])


def frozen_name(number: int) -> str:
    """The name of a file of frozen weights."""
    return f"frozen-{number}.safetensors"


def frozen_files(files: Iterable[str]) -> list[str]:
    """Those of a checkpoint's files that hold frozen weights."""
    return [name for name in files if _FROZEN_FILE.fullmatch(name)]


def piece_name(kind: str, part: str, number: int) -> str:
    """The name of a file of one writer's pieces: of `weights`, of `frozen` weights, or of the optimizers' `state`."""
    if not _PIECE_FILE.fullmatch(name := f"{kind}-{part}-{number}.safetensors"):
        raise ValueError(f"{part!r} cannot be part of a file's name")
    return name


def piece_files(files: Mapping[str, File], *kinds: str) -> dict[str, File]:
    """Those of a checkpoint's files that hold pieces of these kinds."""
    return {name: file for name, file in files.items() if (found := _PIECE_FILE.fullmatch(name)) and found[1] in kinds}


def is_optional_file(name: str) -> bool:
    """Whether a checkpoint may have a file of this name, beside those that all have."""
    return any(kind.fullmatch(name) for kind in (_TABLE_FILE, _FROZEN_FILE, _PIECE_FILE))


def table_files(files: Mapping[str, File], prefix: str = "table") -> dict[str, File]:
    """Those of a checkpoint's files that hold the rows of tables, or of one table."""
    return {name: file for name, file in files.items() if name.startswith(f"{prefix}-")}


def version_for(files: Mapping[str, File], is_delta: bool) -> int:
    """The format of a checkpoint that has these files."""
    if is_delta:
        return 4
    if any(map(_PIECE_FILE.fullmatch, files)):
        return 3
    return 2 if frozen_files(files) else 1


def encode(manifest: Manifest) -> bytes:
    """The manifest as indented JSON, with its checksum set."""
    sealed = replace(manifest, checksum=_checksum(manifest))
    return msgspec.json.format(msgspec.json.encode(sealed)) + b"\n"


def decode(data: bytes, source: str = MANIFEST) -> Manifest:
    """The manifest in `data`. Raises Damaged, or a plain CheckpointError for a newer format."""
    if len(data) > MAX_BYTES:
        raise Damaged(source, f"it is larger than {MAX_BYTES} bytes")
    version = VERSION
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        manifest = msgspec.json.decode(data, type=Manifest)
        written_as = version_for(manifest.files, bool(manifest.follows))
        if manifest.checksum != _checksum(replace(manifest, version=written_as)):
            raise ValueError("it does not match its own checksum")
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        if version > VERSION:
            raise CheckpointError(
                f"{source} has format version {version}, but this Paceline reads up to {VERSION}. Upgrade Paceline."
            ) from None
        raise Damaged(source, str(error)) from None
    if version != written_as:  # the checksum shows that it was written as that version
        raise Damaged(source, f"its version has changed to {version}")
    if {name for name in manifest.files if not is_optional_file(name)} != set(FILES):
        raise Damaged(source, f"it must list exactly {', '.join(FILES)} and files of tables, frozen weights and pieces")
    return manifest


def read_manifest(folder: Folder) -> Manifest | None:
    """The manifest of the checkpoint in `folder`, or None if none is published there."""
    source = f"{folder.url}/{MANIFEST}"
    with attempt(f"read {source}", "Check its permissions, and that its store can be reached."):
        data = folder.read(MANIFEST, MAX_BYTES + 1)
    return None if data is None else decode(data, source)


def read_followed(folder: Folder, manifest: Manifest) -> list[tuple[Folder, Manifest]]:
    """The checkpoints that a delta needs, oldest first. Raises Damaged if one is missing."""
    followed = []
    for name in manifest.follows or ():
        if (earlier := read_manifest(beside := folder.sibling(name))) is None:
            raise Damaged(folder.url, f"it is a delta, and needs the checkpoint {name} beside it")
        followed.append((beside, earlier))
    return followed


def _checksum(manifest: Manifest) -> str:
    canonical = replace(manifest, checksum="", time=float(manifest.time))
    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(canonical, order="deterministic"))
