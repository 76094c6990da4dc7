"""Each recipe builds its data, model and optimizer from fixed seeds, in float64."""

import gzip
import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

FASHION = Path("/usr/share/datasets/fashion-mnist")


class Augmented(Dataset):
    """Draws from all three global generators."""

    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index].flip(-1) if random.random() < 0.5 else self.images[index]
        return image.roll(np.random.randint(-1, 2), -2) + 0.05 * torch.randn_like(image), self.labels[index]


class Images:
    """A convolutional net with BatchNorm, dropout and augmentation. The last batch of an epoch has 6 examples."""

    batch = 24

    def __init__(self):
        torch.manual_seed(0)
        self.data = Augmented(*self.examples(6 * self.batch + 6))
        self.model = nn.Sequential(
            nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(3), nn.Flatten(),
            nn.Dropout(0.3), nn.Linear(36, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 10),
        ).double()  # fmt: skip
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)

    def examples(self, count):
        return torch.rand(count, 1, 8, 8).double(), torch.randint(10, (count,))

    def loss(self, outputs, labels):
        return F.cross_entropy(outputs, labels), len(labels)


class Fashion(Images):
    def examples(self, count):
        images = gzip.decompress((FASHION / "train-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((FASHION / "train-labels-idx1-ubyte.gz").read_bytes())
        pixels = np.frombuffer(images, np.uint8, count * 784, offset=16).reshape(count, 1, 28, 28)
        return torch.tensor(pixels / 255), torch.tensor(list(labels[8 : 8 + count]))


class Text:
    """A small GPT-2 with dropout, on texts of uneven lengths."""

    batch = 24

    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        words = torch.randint(1, 40, (6 * self.batch + 6, 10))
        labels = words.masked_fill(torch.arange(10) >= torch.randint(3, 11, (len(words), 1)), -100)
        self.data = torch.utils.data.TensorDataset(words, labels)
        config = GPT2Config(vocab_size=40, n_positions=10, n_embd=16, n_layer=2, n_head=2, use_cache=False)
        self.model = GPT2LMHeadModel(config).double().train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, eps=1e-6)

    def loss(self, outputs, labels):
        return F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:]), (labels[:, 1:] != -100).sum()


RECIPES = {"images": Images, "fashion": Fashion, "text": Text}
