"""The model, the optimizer and the data that every entry of the slow link uses."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.link import fashion
from benchmarks.link.recipes import WIDTHS, Recipe


def build(recipe: Recipe, seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    layers = [module for shape in pairwise(WIDTHS) for module in (nn.Linear(*shape), nn.ReLU())]
    model = nn.Sequential(*layers[:-1])
    return model, torch.optim.Adam(model.parameters(), recipe.rate, fused=True)


def training_data() -> tuple[Tensor, Tensor]:
    images, labels = fashion.load("train")
    return torch.from_numpy(images), torch.from_numpy(labels)


def flat_weights(model: nn.Module) -> np.ndarray:
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
