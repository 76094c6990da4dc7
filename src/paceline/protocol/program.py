"""How a worker describes the code that it runs and its model's modules, for the coordinator to compare."""

from msgspec import Struct

MAIN = "__main__"
EDITED = "edited"
"""In place of a hash, if the file has changed since the worker loaded it."""


class ScriptCode(Struct, frozen=True):
    """The main script, and the user's own modules that it has imported."""

    files: dict[str, tuple[str, str]] = {}
    """By module name, the file as messages name it, and a hash of its code."""

    @property
    def name(self) -> str:
        """Of the main script's file; empty if there is none."""
        return self.files.get(MAIN, ("", ""))[0]

    def files_unlike(self, other: "ScriptCode") -> list[str]:
        """The modules that both have imported and that differ. Workers need not import the same ones."""
        return [key for key, (_, digest) in self.files.items() if key in other.files and other.files[key][1] != digest]


class ModuleSettings(Struct, frozen=True, array_like=True):
    """One module of a PyTorch model, or one layer of a Keras model."""

    kind: str
    """Its class."""
    settings: dict[str, str] = {}
    """What PyTorch or Keras computes with, such as a dropout rate."""
    attributes: dict[str, str] = {}
    """Plain values on a class of the user's own. They may matter or not."""


class Program(Struct, frozen=True):
    """What a worker runs. It is empty in a lone process."""

    code: ScriptCode = ScriptCode()
    modules: dict[str, ModuleSettings] = {}
    """By their names in the model."""
    has_trained: bool = False
    """An earlier session has trained some of the modules, so its script may have changed them on the way."""
    may_differ: bool = False
    """The user wants no worker refused for this."""
