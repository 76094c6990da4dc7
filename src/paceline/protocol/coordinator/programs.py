"""Compares the script and the model of a worker that opens a session with the job's. docs/guards.md gives the rules.

Every difference that is found raises an alert. Some also refuse the worker.
"""

from typing import NamedTuple

from paceline.protocol.coordinator.run import Run
from paceline.protocol.program import EDITED, ModuleSettings, Program, ScriptCode

_MOST_SCRIPTS = 64
_MOST_FILES = 10_000
_NAMED = 4
_IF_MEANT = "If the difference is meant, set PACELINE_MAY_DIFFER=1."


class ProgramDifference(NamedTuple):
    """A difference in whole sentences, and whether the worker must stay out for it."""

    text: str
    refuses: bool = False


def compare_models(who: str, program: Program, first: Program, others: str = "") -> ProgramDifference | None:
    """Against the session's first worker; or against `others`, who are gone, so that nobody is refused."""
    if not (program.modules and first.modules):
        return None
    difference = _first_difference(program.modules, first.modules)
    is_certain = difference is not None
    if (difference := difference or _first_attribute(program.modules, first.modules)) is None:
        return None
    name, own, theirs = (text[:300] for text in difference)
    where = f"the module {name}" if name else "the model's top module"
    others_have = f"{others} had" if others else "the first worker to arrive has"
    text = f"The workers differ in {where}: {who} has {own}, and {others_have} {theirs}."
    if is_certain and not (others or program.has_trained or first.has_trained or program.may_differ):
        return ProgramDifference(f"{text} Build the same model on every worker. {_IF_MEANT}", refuses=True)
    return ProgramDifference(
        f"{text} It takes part all the same. If that changes what it computes, stop the job and mend it."
    )


def compare_scripts(who: str, program: Program, known: list[ScriptCode], live: Run | None) -> ProgramDifference | None:
    """Against the `known` scripts, which the job's workers have run. One that is let in is added to them."""
    code = program.code
    closest = min(known, key=lambda other: (len(code.files_unlike(other)), other.name != code.name), default=None)
    if closest is None:
        known.append(ScriptCode(dict(code.files)))
        return None
    if not (unlike := code.files_unlike(closest)):
        if len(closest.files) < _MOST_FILES:  # A later session has imported more.
            closest.files.update(code.files)
        return None
    names = [code.files[key][0][:200] for key in unlike]
    files = ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
    text = f"The code in {files} is not the same for {who} as for the workers that came before it."
    is_edit = code.name == closest.name and any(code.files[key][1] != EDITED for key in unlike)
    has_room = len(known) < _MOST_SCRIPTS
    if is_edit and has_room and _can_save(live) and not program.may_differ:
        remedy = "Undo the edit, or start the whole job again: it resumes with the new code on every worker."
        return ProgramDifference(f"{text} It may not join them. {remedy} {_IF_MEANT}", refuses=True)
    if has_room:
        known.append(ScriptCode(dict(code.files)))
    return ProgramDifference(
        f"{text} It takes part all the same, as may others with its code. If the difference changes what a worker "
        "computes, stop the job, and start it again with one script."
    )


def _can_save(run: Run | None) -> bool:
    """A refusal may end the job, which must then lose no step. A cut model may need the very worker that is refused."""
    return bool(run and run.recovery.history and run.donor and run.spec.directory and not run.spec.mode.is_sharded)


def _first_difference(own: dict[str, ModuleSettings], first: dict[str, ModuleSettings]) -> tuple[str, str, str] | None:
    if own == first:
        return None
    for name in first | own:
        ours, theirs = own.get(name), first.get(name)
        if ours is None or theirs is None or ours.kind != theirs.kind:
            return name, ours.kind if ours else "none", theirs.kind if theirs else "none"
        if unlike := _unlike(ours.kind, ours.settings, theirs.settings):
            return name, *unlike
    return None


def _first_attribute(own: dict[str, ModuleSettings], first: dict[str, ModuleSettings]) -> tuple[str, str, str] | None:
    for name, ours in own.items():
        if unlike := _unlike(ours.kind, ours.attributes, first[name].attributes):
            return name, *unlike
    return None


def _unlike(kind: str, ours: dict[str, str], theirs: dict[str, str]) -> tuple[str, str] | None:
    """Of the values that both have, since another release of a library may add one."""
    if not (keys := [key for key, value in ours.items() if theirs.get(key, value) != value]):
        return None
    own, other = (", ".join(f"{key}={values[key]}" for key in keys) for values in (ours, theirs))
    return f"{kind}({own})", f"{kind}({other})"
