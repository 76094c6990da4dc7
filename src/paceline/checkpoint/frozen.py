"""Frozen weights in files of their own, which a run writes once and links into each later checkpoint.

A file is found again by the checksum of the bytes that it would have now, so a tensor that has changed is never
served stale. Each folder has its own link or copy, so deleting one checkpoint cannot harm another.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress

from torch import Tensor, nn

from paceline.checkpoint.checksum import check
from paceline.checkpoint.dense_file import Draft, store_file
from paceline.errors import CheckpointError
from paceline.storage.archive import Archive
from paceline.storage.folder import Folder, Location, attempt
from paceline.storage.manifest import BEST, File
from paceline.tensors.naming import own_name

MIN_BYTES = 1 << 20
MIN_SHARE = 0.1
"""With fewer frozen bytes, or a smaller share of the weights, a checkpoint keeps all in its one weights file."""
FILE_BYTES = 256 << 20
"""What a change to one frozen tensor costs at most, unless that tensor is larger."""

Tensors = dict[str, Tensor]
Place = tuple[Folder, str]
"""A checkpoint's folder, and the name of a file in it."""


def frozen_names(model: nn.Module) -> frozenset[str]:
    """The parameters that take no gradient."""
    return frozenset(own_name(n) for n, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad)


def split(tensors: Tensors, frozen: Collection[str]) -> tuple[Tensors, list[Tensors]]:
    """The tensors of the weights file, and those of each frozen file."""
    apart = {name: tensors[name] for name in sorted(frozen) if name in tensors}
    if _size(apart) < max(MIN_BYTES, MIN_SHARE * _size(tensors)):
        return tensors, []
    return {name: tensor for name, tensor in tensors.items() if name not in apart}, in_groups(apart)


def in_groups(tensors: Tensors) -> list[Tensors]:
    """Those of each file, of up to `FILE_BYTES` or one larger tensor."""
    groups: list[Tensors] = []
    room = -1
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            groups.append({})
            room = FILE_BYTES
        groups[-1][name] = tensor
        room -= tensor.nbytes
    return groups


class FrozenWriter:
    """Puts frozen files into new checkpoints, for `write`. It remembers where it last put each.

    A damaged file must not pass into a new checkpoint. So one on a disk is read at each save. In a store that would
    be a download, so there only a file that this writer did not put itself is read.
    """

    def __init__(self) -> None:
        self._last: dict[File, Place] = {}

    def write(self, drafts: Mapping[str, Draft], folder: Folder, run: Location) -> dict[str, File]:
        """Gives `folder` these files, by name."""
        files = {}
        published = _published(run) if drafts else {}
        for name, draft in drafts.items():
            file = draft.measure()
            sources = [(self._last.get(file), folder.is_local), (published.get(file), True)]
            if not any(source and _linked(source, folder, name, file, verify) for source, verify in sources):
                file = store_file(draft, folder, name)
            files[name] = file
        self._last = {file: (folder, name) for name, file in files.items()}
        return files


def _published(run: Location) -> dict[File, Place]:
    """The newest place of each file in the run's checkpoints, its best ones too."""
    best = Folder.at(run) / BEST
    archives = [Archive(run), *(Archive((best / name).url) for name in best.entries())]
    manifests = [(manifest, archive) for archive in archives for manifest in archive.manifests()]
    places: dict[File, Place] = {}
    for manifest, archive in sorted(manifests, key=lambda pair: pair[0].time):
        folder = Folder.at(archive.path(manifest.name))
        places |= {file: (folder, name) for name, file in manifest.files.items()}
    return places


def _linked(source: Place, folder: Folder, name: str, file: File, verify: bool) -> bool:
    """False if the source has been pruned or damaged, or if this disk or store cannot link."""
    with suppress(CheckpointError), attempt(f"link {folder.url}/{name}"):
        folder.link(name, *source)
        if verify:
            check(folder, name, file)
        if folder.fs.size(folder.path(name)) == file.size:
            return True
    folder.delete(name)  # Writing through a link would change the other checkpoints.
    return False


def _size(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
