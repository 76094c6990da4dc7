"""A folder of predictions: numbered parts, each of which appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from safetensors import safe_open
from safetensors.torch import save

from paceline.checkpoint.weights import FileLayout, lay_out, restore
from paceline.errors import CheckpointError, UsageError
from paceline.inference import outputs
from paceline.storage.folder import Folder, Location, attempt
from paceline.tensors import tree

INDEX = "predictions.json"


class PartsIndex(msgspec.Struct):
    """The file that says what the parts were made from, and whether all are there."""

    made_from: str
    """A digest of the data, the weights and the options."""
    parts: int | None = None
    """None until all are there."""
    version: int = 1


class Parts:
    """The folder of a prediction, with a file for each piece."""

    def __init__(self, location: Location) -> None:
        self._folder = Folder.at(location)
        self.url = self._folder.url

    def open(self, made_from: str) -> int:
        """Claims the folder, and gives the number of parts that an earlier try has left in it."""
        with attempt(f"write predictions to {self.url}"):
            index, names = self._index(), self._folder.entries()
            if index.made_from != made_from if index else any(name.startswith("part-") for name in names):
                raise UsageError(
                    f"{self.url} holds predictions of other data, weights or options. Use another folder, or empty it."
                )
            if index is None:
                self._folder.create()
                self._folder.replace(INDEX, msgspec.json.encode(PartsIndex(made_from)))
            for name in names:
                if name.startswith(".part-"):  # a draft, whose writer was killed
                    self._folder.delete(name)
            return next(number for number in range(len(names) + 1) if _name(number) not in names)

    def write(self, number: int, batches: outputs.Batches) -> None:
        """One piece's outputs."""
        layout = lay_out(_untied(outputs.to_part(batches)))
        with attempt(f"write predictions to {self.url}"):
            self._folder.replace(_name(number), save(layout.tensors, layout.metadata))

    def finish(self, made_from: str, parts: int) -> None:
        """Records that the prediction is complete, with so many parts."""
        with attempt(f"write predictions to {self.url}"):
            self._folder.replace(INDEX, msgspec.json.encode(PartsIndex(made_from, parts)))

    def read(self) -> Iterator[tuple[Any, int]]:
        """The outputs, in order."""
        with attempt(f"read {self.url}/{INDEX}"):
            index = self._index()
        if index is None or index.parts is None:
            problem = "are not complete" if index else "do not exist"
            raise CheckpointError(f"The predictions in {self.url} {problem}. Run predict(..., to=...) to its end.")
        for number in range(index.parts):
            with attempt(f"read {self.url}/{_name(number)}"), tempfile.TemporaryDirectory() as local:
                self._folder.fs.get_file(self._folder.path(_name(number)), str(path := Path(local, "part")))
                with safe_open(path, framework="pt") as file:
                    names = file.keys()
                    part = restore(
                        FileLayout({name: file.get_tensor(name).clone() for name in names}, file.metadata(), {})
                    )
            yield from outputs.from_part(part)

    def _index(self) -> PartsIndex | None:
        data = self._folder.read(INDEX, 4096)
        return None if data is None else msgspec.json.decode(data, type=PartsIndex)


def read_predictions(folder: Location, *, single_examples: bool = True) -> Iterator[Any]:
    """The outputs that `predict(..., to=folder)` wrote, in input order, one part in memory at a time."""
    for some, size in Parts(folder).read():
        yield from outputs.examples(some, size) if single_examples else [some]


def _name(number: int) -> str:
    return f"part-{number:08d}.safetensors"


def _untied(part: dict[str, Any]) -> dict[str, Any]:
    """A part has no manifest to keep aliases in, so one tensor under two keys is stored twice."""
    return {key: tree.detach(value) for key, value in part.items()}
