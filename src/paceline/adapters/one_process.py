"""Makes Accelerate, and the Trainer that stands on it, take each worker for a job of one process."""

import os
from unittest import mock

import torch
from accelerate.state import AcceleratorState, PartialState
from torch import nn

from paceline.cluster import Cluster
from paceline.collective.backends import end_foreign_group
from paceline.errors import UsageError
from paceline.step.devices import choose_device

_RANKS = ("LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_SHARD = "For a model that fits no device, pass paceline=dict(strategy=paceline.Hybrid(shard=...))."


def refuse_conflicts(**options: object) -> None:
    """Raises for each option that is set, and for the same in the environment of `accelerate launch`."""
    for name in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        variable = f"ACCELERATE_USE_{name}"
        options[variable] = os.environ.get(variable, "").lower() == "true"
    for name, value in options.items():
        if value:
            raise UsageError(f"{name} distributes the model, which Paceline does itself. Leave it out. {_SHARD}")


def become_one_process(cluster: Cluster, on_cpu: bool) -> torch.device:
    """Replaces Accelerate's state if a launcher's variables have made it a distributed one. Gives the device."""
    device = choose_device("cpu" if on_cpu else None, nn.Module(), cluster)
    if PartialState._shared_state.get("backend"):  # noqa: SLF001
        end_foreign_group()
        AcceleratorState._reset_state(reset_partial_state=True)  # noqa: SLF001
    with mock.patch.dict(os.environ):
        for variable in _RANKS:
            os.environ.pop(variable, None)
        PartialState(cpu=on_cpu).device = device
    return device


def show_role(is_main: bool) -> None:
    """Both libraries write and print where this index is 0."""
    state = PartialState()
    state.process_index = state.local_process_index = int(not is_main)
