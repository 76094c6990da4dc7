"""Fine-tunes DistilGPT2 on short texts, and saves a model that plain Transformers loads.

python examples/finetune_gpt2.py
paceline run --workers 2 examples/finetune_gpt2.py --text FOLDER --steps 200
"""

import argparse
import random
import re
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import paceline
from paceline.hooks import Log, StopAtStep

HELD_OUT = 64


def read_texts(folder):
    """The entries of fortune files, which lines of `%` divide, and the paragraphs of other files."""
    texts = set()
    for path in folder.rglob("*"):
        if path.is_file() and path.suffix in ("", ".txt", ".md"):
            content = path.read_text("utf-8", "replace")
            parts = re.split(r"\n%\n" if "\n%\n" in content else r"\n\s*\n", content)
            texts |= {" ".join(part.split()) for part in parts if len(part.split()) > 1}
    if len(texts) <= HELD_OUT:
        raise SystemExit(
            f"{folder} has {len(texts)} texts, and more than {HELD_OUT} are needed. "
            "Install Debian's `fortunes`, or give --text a folder of .txt files."
        )
    return random.Random(0).sample(sorted(texts), len(texts))  # Every worker needs the same order.


def token_loss(outputs, labels):
    """The model's loss is a mean over the tokens that it predicts, so that count is its weight."""
    return outputs.loss, (labels[:, 1:] != -100).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--text", type=Path, default="/usr/share/games/fortunes", metavar="FOLDER")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=8, help="texts behind one update")
    parser.add_argument("--tokens", type=int, default=48, help="the most that are kept of a text")
    parser.add_argument("--output", default="runs/tuned", metavar="FOLDER")
    arguments = parser.parse_args()

    texts = read_texts(arguments.text)
    with paceline.Cluster.detect().chief_first():  # One worker downloads, and the others find the cache.
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model).train()
    tokenizer.pad_token = tokenizer.eos_token

    def collate(texts):
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=arguments.tokens, return_tensors="pt")
        inputs["labels"] = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
        return inputs, inputs["labels"]

    held_out = DataLoader(texts[:HELD_OUT], 16, collate_fn=collate)
    train = DataLoader(texts[HELD_OUT:], arguments.batch_size, shuffle=True, collate_fn=collate)
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    with paceline.Session(
        model,
        optimizer,
        token_loss,
        scheduler=get_linear_schedule_with_warmup(optimizer, arguments.steps // 10, arguments.steps),
        clip_norm=1.0,
        hooks=[StopAtStep(last_step=arguments.steps), Log(every_steps=5)],
    ) as session:
        before = session.evaluate(held_out)["loss"]
        for inputs, labels in session.batches(train, epochs=None):
            session.step(inputs, labels)
        after = session.evaluate(held_out)["loss"]
    if session.is_chief:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
        print(f"held-out loss {before:.4f} before, {after:.4f} after; saved in {arguments.output}")


if __name__ == "__main__":
    main()
