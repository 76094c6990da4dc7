"""What changes in a Session whose script runs under `paceline check`."""

from collections.abc import Callable
from dataclasses import replace

import torch

from paceline.check.recorder import StepRecorder
from paceline.check.way import ScriptFacts, Way
from paceline.protocol.worker.ports import TrainingState
from paceline.session.options import SessionOptions, listed
from paceline.session.setup import Setup


def checked_options(options: SessionOptions, way: Way) -> SessionOptions:
    """A directory, so that it can resume; and to test the loss, the batch in so many parts."""
    options = replace(options, directory=options.directory or way.in_place_of(""))
    if not way.parts:
        return options
    # Parts of one slice get the same augmentation as the whole, but `accumulate` serves only one optimizer.
    slices, accumulate = (1, way.parts) if len(listed(options.optimizer)) == 1 else (way.parts, 1)
    return replace(options, slices=slices, accumulate=accumulate, micro_batches=1)


def step_recorder(way: Way, setup: Setup, is_pytorch: bool, gather: Callable[[], TrainingState]) -> StepRecorder:
    """The hook, with what is known of the session before it opens."""
    dtypes = {parameter.dtype for parameter in setup.replica.inventory.parameters if parameter.is_floating_point()}
    facts = ScriptFacts(
        str(setup.chosen),
        setup.chosen.mode(2, 1).slices_batches,
        is_pytorch,
        has_stages=bool(setup.plan and setup.plan.cuts and setup.plan.layout.grid.stages > 1),
        epsilon=max(torch.finfo(dtype).eps for dtype in dtypes | {setup.half or torch.float64}),
        has_fixed_slices=bool(setup.options.slices or setup.process.settings.slices),
    )
    return StepRecorder(way, facts, setup.replica, list(setup.options.objects.values()), gather)
