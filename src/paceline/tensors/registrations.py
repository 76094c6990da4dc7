"""Notices that a script has given its model other tensors or modules, at no cost to the steps in which it has not."""

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.utils.hooks import RemovableHandle

from paceline.tensors.naming import Survey


class Registrations:
    """Listens to PyTorch's registration hooks. A `Replica` has one, and surveys the model if it `has_changed`."""

    def __init__(self, found: Survey) -> None:
        self.has_changed = False
        self.expect(found)

    def expect(self, found: Survey) -> None:
        """The model is as it was `found`."""
        self.has_changed = False
        self._modules = set(map(id, found.all_modules))
        self._buffers = {(id(each.owner[0]), each.owner[1]) for each in found.buffers + found.unsaved}

    def note_change(self) -> None:
        """For a change that registers nothing."""
        self.has_changed = True

    def listen(self) -> list[RemovableHandle]:
        """Until the handles are removed."""
        return [
            modules.register_module_buffer_registration_hook(self._on_buffer),
            modules.register_module_parameter_registration_hook(self._on_other),
            modules.register_module_module_registration_hook(self._on_other),
        ]

    def _on_buffer(self, module: nn.Module, name: str, _: object) -> None:
        """Modules assign to a known buffer at every pass. `Buffers` notices if its shape changes."""
        if not torch.compiler.is_compiling() and (id(module), name) not in self._buffers:
            self._on_other(module, name, None)

    def _on_other(self, module: nn.Module, name: str, _: object) -> None:
        if not torch.compiler.is_compiling() and id(module) in self._modules:
            self.has_changed = True
