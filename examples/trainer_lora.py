"""Fine-tunes DistilGPT2 with LoRA through the Trainer, and saves an adapter that plain PEFT loads.

python examples/trainer_lora.py
paceline run --workers 2 examples/trainer_lora.py
paceline run --workers 2 --strategy hybrid:shard=GPT2Block examples/trainer_lora.py
"""

import argparse
from pathlib import Path

from finetune_gpt2 import HELD_OUT, read_texts
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, set_seed

import paceline
from paceline.transformers import Trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--text", type=Path, default="/usr/share/games/fortunes", metavar="FOLDER")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="runs/lora", metavar="FOLDER")
    arguments = parser.parse_args()

    texts = read_texts(arguments.text)
    with paceline.Cluster.detect().chief_first():  # One worker downloads, and the others find the cache.
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        base = AutoModelForCausalLM.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.eos_token
    set_seed(0)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, fan_in_fan_out=True))

    def collate(texts):
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=48, return_tensors="pt")
        return dict(inputs, labels=inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100))

    args = TrainingArguments(
        arguments.output,
        per_device_train_batch_size=4,
        max_steps=arguments.steps,
        learning_rate=1e-3,
        logging_steps=5,
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    trainer = Trainer(model, args, collate, train_dataset=texts[HELD_OUT:], eval_dataset=texts[:HELD_OUT])
    trainer.train()
    trainer.save_model()
    loss = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"held-out loss {loss:.4f}; saved in {arguments.output}")


if __name__ == "__main__":
    main()
