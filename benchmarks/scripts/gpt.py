"""GPT-2 (Radford et al., 2019) at any size. Its only dropout is on what each block adds."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Gpt

_HEAD_WIDTH = 64


class Block(nn.Module):
    def __init__(self, width: int, dropout: float = 0.0, head_width: int = _HEAD_WIDTH) -> None:
        super().__init__()
        self.head_width = head_width
        self.dropout = nn.Dropout(dropout)
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.query_key_value(self.attention_norm(x)).chunk(3, -1)
        heads = [part.unflatten(-1, (-1, self.head_width)).transpose(1, 2) for part in parts]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.out(attended))
        return x + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh")))


class LanguageModel(nn.Module):
    """The output layer shares its weights with the table of words."""

    def __init__(self, size: Gpt, head_width: int = _HEAD_WIDTH) -> None:
        super().__init__()
        self.words = nn.Embedding(size.words, size.width)
        self.positions = nn.Parameter(torch.empty(size.length, size.width))
        self.blocks = nn.Sequential(*(Block(size.width, size.dropout, head_width) for _ in range(size.blocks)))
        self.norm = nn.LayerNorm(size.width)
        for weight in (self.words.weight, self.positions):
            nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(self.norm(self.blocks(self.words(tokens) + self.positions)), self.words.weight)


def next_word_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
