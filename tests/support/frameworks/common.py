"""A small GPT-2 in float64, and padded texts of which the last global batch is short."""

import torch
from torch.nn.utils.rnn import pad_sequence

EXAMPLES, GLOBAL_BATCH, EPOCHS, STEPS = 42, 8, 3, 18


def nothing(point):
    pass


def model(dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = GPT2Config(vocab_size=32, n_positions=16, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    config.update(rates)
    return GPT2LMHeadModel(config).double()


def texts(count=EXAMPLES, seed=1):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 12, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(1, 32, (length,), generator=generator)} for length in lengths]


def collate(examples):
    labels = pad_sequence([example["input_ids"] for example in examples], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp_min(0), "attention_mask": (labels != -100).long(), "labels": labels}


def adam(parameters):
    """With an epsilon that does not magnify rounding: the model computes its loss in float32."""
    return torch.optim.AdamW(parameters, 0.01, eps=1e-2)
