"""Generative models: a language model on text of varying length, and a GAN."""

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

import paceline as pl
from programs.classifiers import descend
from programs.runner import shuffled, weights_of

TEXTS, BATCH, EPOCHS = 42, 16, 2


def _language_parts():
    torch.manual_seed(0)
    texts = [torch.randint(1, 40, (int(length),)) for length in torch.randint(2, 24, (TEXTS,))]
    for row in shuffled(TEXTS, BATCH)[0][:8]:  # Worker 0's first slice has nothing to predict.
        texts[row] = texts[row][:1]
    config = GPT2Config(
        vocab_size=40, n_positions=24, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0,
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0,
    )  # fmt: skip
    lm = GPT2LMHeadModel(config)
    opt = optim.AdamW(lm.parameters(), 0.01, eps=1e-3)  # A small eps would magnify rounding.
    return lm, opt, optim.lr_scheduler.LambdaLR(opt, lambda step: min(1, (step + 1) / 4)), texts


def collate(texts):
    ids = pad_sequence(texts, batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return BatchEncoding({"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}), labels


def token_loss(out, labels):
    return out.loss, (labels[:, 1:] != -100).sum()


def language_model(strategy, folder, precision="fp32"):
    lm, opt, warmup, texts = _language_parts()
    loader, dtypes = DataLoader(texts, BATCH, shuffle=True, collate_fn=collate, num_workers=1), set()
    lm.lm_head.register_forward_hook(lambda _, __, logits: dtypes.add(logits.dtype))
    with pl.Session(
        lm, opt, token_loss, strategy=strategy, scheduler=warmup, clip_norm=1.0, precision=precision,
        micro_batches=4, directory=folder / "run",
    ) as s:  # fmt: skip
        steps = [s.step(inputs, labels) for inputs, labels in s.batches(loader, epochs=EPOCHS)]
    if s.is_chief:
        lm.save_pretrained(folder / f"tuned-{s.cluster.index}")
    return weights_of(lm), [(step.loss, step.grad_norm) for step in steps], dtypes


def plain_language_model():
    (lm, opt, warmup, texts), steps = _language_parts(), []
    for epoch in range(EPOCHS):
        for rows in shuffled(TEXTS, BATCH, epoch):
            opt.zero_grad()
            loss = lm(**collate([texts[row] for row in rows])[0]).loss
            loss.backward()
            steps.append((loss.item(), nn.utils.clip_grad_norm_(lm.parameters(), 1.0).item()))
            opt.step()
            warmup.step()
    return weights_of(lm), steps


def labels_without_a_loss():
    """Both workers come to the error, so neither is left waiting."""
    lm, opt, _, texts = _language_parts()
    inputs, _ = collate([texts[0][:1].repeat(3), texts[0][:1].repeat(5)])
    with pl.Session(lm, opt) as s:
        try:
            s.step(inputs)
        except pl.UsageError as error:
            return str(error)
    return None


def _gan_parts():
    torch.manual_seed(0)
    G, D = (nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o)) for i, o in ((4, 2), (2, 1)))
    opt_d, opt_g = (optim.Adam(net.parameters(), 0.01, eps=1e-3) for net in (D, G))
    return G, D, opt_d, opt_g, torch.randn(43, 2) + 2


def critic_loss(on_real, on_fake):
    return (F.softplus(-on_real) + F.softplus(on_fake)).mean()


def generator_loss(on_fake):
    return F.softplus(-on_fake).mean()


def gan(strategy, directory):
    G, D, opt_d, opt_g, photos = _gan_parts()
    both, noises = nn.ModuleDict({"g": G, "d": D}), []
    G.register_forward_pre_hook(lambda _, inputs: noises.append(inputs[0]))
    hooks = [pl.hooks.Checkpoint(every_steps=3, keep=10)]
    with pl.Session(both, [opt_d, opt_g], strategy=strategy, directory=directory, hooks=hooks) as s:
        for real in s.batches(photos, 16, epochs=2):
            fake = G(torch.randn(len(real), 4, device=s.device))
            if s.update(critic_loss(D(real), D(fake.detach())), optimizer=opt_d).applied:
                s.update(generator_loss(D(fake)), optimizer=opt_g)
    return weights_of(both), noises, s.global_step


def plain_gan(noises):
    """The weights after each batch, given the noise that was drawn for it."""
    G, D, opt_d, opt_g, photos = _gan_parts()
    history = []
    for rows, noise in zip(shuffled(43, 16, 0) + shuffled(43, 16, 1), noises, strict=True):
        fake = G(noise)
        descend(opt_d, critic_loss(D(photos[rows]), D(fake.detach())))
        descend(opt_g, generator_loss(D(fake)))
        history.append(weights_of(nn.ModuleDict({"g": G, "d": D})))
    return history
