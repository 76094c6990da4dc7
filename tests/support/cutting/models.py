"""Small models with the shapes that make cutting hard. Each comes with seeded data and a loss."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

EXAMPLES, BATCH = 23, 10
"""The last batch has 3 examples, so only one worker gets a slice of it."""
WORDS, CLASSES = 53, 4099


@dataclass(frozen=True)
class Problem:
    build: Callable
    data: Callable
    """Gives the examples, as a list of pairs or a pair of tensors."""
    loss: Callable = F.cross_entropy
    collate: Callable | None = None
    frozen_statistics: bool = False


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width + 1),
            nn.Linear(3 * width + 1, width),
        )

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Tower(nn.Module):
    """It has a skip across all blocks, a weight outside any block, an unused layer and a frozen one."""

    def __init__(self, classes=5):
        super().__init__()
        self.stem, self.gain = nn.Linear(7, 12), nn.Parameter(torch.ones(12))
        self.blocks = nn.ModuleList(Residual(12) for _ in range(4))
        self.unused, self.head = nn.Linear(12, 12), nn.Linear(12, classes)
        self.blocks[1].up.weight.requires_grad_(False)

    def reset_parameters(self):
        nn.init.ones_(self.gain)

    def forward(self, x):
        x = first = self.stem(x)
        for block in self.blocks:
            x = block(x)
            x *= 0.9
        return self.head((x + first) * self.gain)


class Mixture(nn.Module):
    """It skips the experts that get no token. The last never gets one."""

    def __init__(self, width=12):
        super().__init__()
        self.router, self.shared = nn.Linear(width, 4), nn.Linear(width, width)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 9), nn.Tanh(), nn.Linear(9, width)) for _ in range(5)
        )

    def forward(self, x):
        weights, chosen = self.router(x).softmax(1).topk(2)
        out = self.shared(x)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            if len(rows):
                out = out.index_add(0, rows, expert(x[rows]) * weights[rows, places, None])
        return out.tanh()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 16, padding_idx=30, sparse=True)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True), 2)
        self.head = nn.Linear(16, 5)

    def forward(self, ids):
        return self.head(self.encoder(self.words(ids)).mean(1))


class Unruly(nn.Module):
    """It uses weights outside their layers, changes a view in place, packs sequences and masks a gradient."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, 8), nn.Embedding(9, 8)
        self.mix, self.rnn = nn.Linear(8, 8), nn.GRU(8, 8, batch_first=True)
        self.pruned = prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.3)
        self.mix.bias.register_hook(lambda gradient: gradient * (torch.arange(8) % 2))

    def forward(self, ids):
        x = self.mix(self.words(ids) + self.places.weight[: ids.size(1)]).relu_()
        packed = nn.utils.rnn.pack_padded_sequence(x, [ids.size(1)] * len(ids), batch_first=True)
        x = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]
        return self.pruned(x[:, -1]) @ F.normalize(self.words.weight).T


class Penalized(Tower):
    """Its loss has the gradient of its output, as a critic's has, and all its weights."""

    def forward(self, x):
        with torch.enable_grad():
            logits = super().forward(x := x.clone().requires_grad_())
            (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
        return logits * (
            1 + slope.square().sum(1, keepdim=True) + 0.01 * sum(p.square().sum() for p in self.parameters())
        )


def mixture():
    return nn.Sequential(nn.Linear(7, 12), Mixture(), Mixture(), nn.Linear(12, 5))


def convolutions():
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(6, 5)),
    )


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": WORDS, "n_positions": 32, "n_embd": 16, "n_layer": 4, "n_head": 2}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    return MixtralForCausalLM(MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, num_local_experts=5))


def resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=CLASSES))
    for name, layer in model.named_modules():
        if name.endswith("layer.2.normalization"):
            nn.init.constant_(layer.weight, 0.1)  # With frozen statistics nothing else keeps its activations small.
    return model


def labelled(*shape, classes=5):
    return lambda: (torch.randn(EXAMPLES, *shape), torch.randint(classes, (EXAMPLES,)))


def sentences():
    """Of varying length. In the first batch, the later worker's slice has no label at all."""
    texts = [torch.randint(1, WORDS, (int(length),)) for length in torch.randint(3, 12, (EXAMPLES,))]
    return [(text, torch.full_like(text, -100) if 5 <= number < 10 else text) for number, text in enumerate(texts)]


def padded(pairs):
    ids = nn.utils.rnn.pad_sequence([text for text, _ in pairs], batch_first=True)
    labels = nn.utils.rnn.pad_sequence([labels for _, labels in pairs], batch_first=True, padding_value=-100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}, labels


def token_loss(outputs, labels):
    return outputs.loss, (labels[:, 1:] != -100).sum()


def shifted_loss(outputs, labels):
    counts = (labels[:, 1:] != -100).flatten()
    each = F.cross_entropy(outputs.logits[:, :-1].reshape(-1, WORDS), labels[:, 1:].flatten(), reduction="none")
    return each.sum() / counts.sum(), counts.sum()


def smoothed(logits, labels):
    return F.cross_entropy(logits, labels, label_smoothing=0.1)


def of_logits(outputs, labels):
    return F.cross_entropy(outputs.logits, labels)


PROBLEMS = {
    "tower": Problem(Tower, labelled(7)),
    "classifier": Problem(lambda: Tower(CLASSES), labelled(7, classes=CLASSES), smoothed),
    "mixture": Problem(mixture, labelled(7)),
    "encoder": Problem(Encoder, lambda: (torch.randint(WORDS, (EXAMPLES, 6)), torch.randint(5, (EXAMPLES,)))),
    "unruly": Problem(Unruly, lambda: (torch.randint(WORDS, (EXAMPLES, 6)), torch.randint(WORDS, (EXAMPLES,)))),
    "penalized": Problem(Penalized, labelled(7)),
    "convolutions": Problem(convolutions, labelled(3, 8, 8), frozen_statistics=True),
    "gpt2": Problem(gpt2, sentences, token_loss, padded),
    "gpt2-shifted": Problem(gpt2, sentences, shifted_loss, padded),
    "mixtral": Problem(mixtral, sentences, token_loss, padded),
    "resnet50": Problem(resnet50, labelled(3, 32, 32, classes=CLASSES), of_logits, frozen_statistics=True),
}
