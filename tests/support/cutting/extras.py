"""Mixtures whose blocks leave a term of the loss beside their output, in the ways in which people write that."""

import torch
import torch.nn.functional as F
from torch import nn

import paceline
from cutting.in_turn import prepared


class Router(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        self.logits = super().forward(x)
        return self.logits.softmax(1)


class Block(nn.Module):
    """It gives its term to `keep`."""

    def __init__(self, keep):
        super().__init__()
        self.router, self.branches, self.keep = Router(), nn.Linear(6, 18), keep

    def forward(self, x, *others):
        shares = self.router(x)
        self.keep(self, shares.mean(0).square().sum(), *others)
        return x + (self.branches(x).view(-1, 3, 6).tanh() * shares[..., None]).sum(1)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(self.keep) for _ in range(4))

    def through(self, x, *others):
        for block in self.blocks:
            x = block(x, *others)
        return x

    def forward(self, x, y):
        return F.mse_loss(self.through(x), y) + self.extra()


class InAttributes(Mixture):
    """One term is a scalar of the block, and another comes from the logits that a module inside it keeps."""

    def keep(self, block, term):
        block.term = term

    def extra(self):
        return sum(block.term + block.router.logits.logsumexp(1).square().mean() for block in self.blocks)


class Sometimes(Mixture):
    """Whether a block has a term depends on the data."""

    def keep(self, block, term):
        block.term = term if int(term * 1e6) % 2 else None

    def extra(self):
        return sum(block.term for block in self.blocks if block.term is not None)


class InContainers(Mixture):
    """All blocks share a list, which is emptied only at the end of the pass. Each has a dict of its own."""

    def __init__(self):
        super().__init__()
        self.terms = []
        for block in self.blocks:
            block.terms, block.notes = self.terms, {"losses": {}}

    def keep(self, block, term):
        block.terms.append(term)
        block.notes["losses"]["balance"] = (term.square(), 0.5)

    def extra(self):
        total = sum(self.terms)
        self.terms.clear()
        pairs = [block.notes["losses"].pop("balance") for block in self.blocks]
        return total + sum(term * factor for term, factor in pairs)


class Total:
    def __init__(self):
        self.value = torch.zeros((), dtype=torch.float64)


class InATotal(Mixture):
    """The blocks add to one tensor in place."""

    def __init__(self):
        super().__init__()
        self.total = Total()
        for block in self.blocks:
            block.total = self.total

    def keep(self, block, term):
        block.total.value += term

    def extra(self):
        value, self.total.value = self.total.value, torch.zeros((), dtype=torch.float64)
        return value


class InAnArgument(Mixture):
    def keep(self, block, term, terms):
        terms.append(term)

    def forward(self, x, y):
        terms = []
        return F.mse_loss(self.through(x, terms), y) + torch.stack(terms).sum()


class Mixtral(nn.Module):
    """Transformers collects the routers' logits with forward hooks."""

    def __init__(self):
        from transformers import MixtralConfig, MixtralForCausalLM

        super().__init__()
        sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}
        options = {"output_router_logits": True, "router_aux_loss_coef": 1.0, "experts_implementation": "eager"}
        self.inner = MixtralForCausalLM(MixtralConfig(**sizes, **heads, **options, use_cache=False))

    def forward(self, x, y):
        words = (x.abs() * 100).long() % 11
        return self.inner(input_ids=words, labels=words).loss.double()


def own_terms(worker):
    """The script reads the terms after a step, and empties their list itself."""

    class Listing(InContainers):
        def extra(self):
            return sum(self.terms)

    model, optimizer, data = prepared(Listing)
    found = []
    with paceline.Session(model, optimizer, strategy=paceline.Hybrid(stages=2)) as session:
        for _ in range(2):
            session.step(tuple(part[worker.index :: 2] for part in data))
            found.append(torch.stack(model.terms))
            model.terms.clear()
    return found
