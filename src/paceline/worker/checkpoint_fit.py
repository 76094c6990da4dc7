"""Decides whether a checkpoint is of the script's model, and gives a released one the names of its state dict."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paceline.checkpoint.contents import Contents
from paceline.errors import MismatchError, RestartRequired
from paceline.tensors.entry import dtype_name
from paceline.tensors.inventory import Inventory
from paceline.tensors.naming import EXTRA_STATE


def changes_of(weights: Mapping[str, Any], parameters: str, inventory: Inventory) -> dict[str, Any]:
    """For a checkpoint: how its tensors differ from those that the script opened its session with."""
    gone = {entry.name for entry in inventory.entries}.difference(inventory.names)
    return {
        "opened with": inventory.first_digest,
        "parameters": parameters or inventory.digest,
        "buffers": sorted(gone | inventory.late_among(weights).keys()),
    }


def fitted(contents: Contents, inventory: Inventory, source: str, trains: bool) -> Contents:
    """Raises unless `contents` are of this model, or of what a script that `trains` will make of it."""
    if inventory.found.paths.keys() & contents.weights.keys():
        contents = _with_present_names(contents, inventory)
    changes = contents.state.get("changes", {})
    if trains and changes and changes["parameters"] != inventory.digest:
        if changes["parameters"] == inventory.first_digest:
            raise RestartRequired(
                f"{source} is from before the script changed its model. Start the script again; it will resume there."
            )
        if changes["opened with"] == inventory.first_digest:
            if inventory.follows == "everything":
                return contents
            raise MismatchError(
                f"{source} is of the model as the script changed it while the Session was open, which this strategy "
                "cannot follow on a resume. Use allreduce; or make the change before the Session opens."
            )
    ours = {name: inventory.entries[index] for name, index in inventory.names.items()}
    described = {name: f"{entry.dtype}{list(entry.shape)}" for name, entry in ours.items()}
    described |= {name: _described(table.weight) for name, table in inventory.table_names.items()}
    theirs = {
        name: _described(value)
        for name, value in contents.weights.items()
        if not name.endswith(EXTRA_STATE) and name not in inventory.found.computed
    }
    free = {*changes.get("buffers", ()), *inventory.late} if inventory.follows != "nothing" else ()
    differences = [name for name in described | theirs if described.get(name) != theirs.get(name) and name not in free]
    if differences:
        name = differences[0]
        more = f" ({len(differences)} tensors differ in all)" * (len(differences) > 1)
        raise MismatchError(
            f"{source} is of another model: for {name} it has {theirs.get(name, 'nothing')}, and this model "
            f"has {described.get(name, 'nothing')}{more}. Use a new directory, or build the model that wrote it."
        )
    return contents


def _described(value: Any) -> str:
    return f"{dtype_name(value.dtype)}{list(value.shape)}" if hasattr(value, "shape") else type(value).__name__


def _with_present_names(contents: Contents, inventory: Inventory) -> Contents:
    """A released checkpoint names tensors by their paths, and lacks the buffers that have other names."""
    paths = inventory.found.paths
    lacking = {each.name: each.tensor.detach().cpu() for each in inventory.found.buffers if each.name != each.path}
    weights = lacking | {paths.get(name, name): value for name, value in contents.weights.items()}
    return replace(contents, weights=weights, state=_renamed(contents.state, paths))


def _renamed(value: Any, paths: dict[str, str]) -> Any:
    """Names are keys of states, and items of groups. The script's `state` objects have names of their own."""
    if type(value) is dict:
        return {paths.get(k, k): v if k in ("objects", "hooks") else _renamed(v, paths) for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_renamed(item, paths) for item in value)
    return paths.get(value, value) if isinstance(value, str) else value
