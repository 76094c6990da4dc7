"""Tiny Transformers models, saved as Hugging Face folders, and the ways in which tests start from them."""

import peft
import torch
import transformers

import paceline

TOKENS = torch.randint(0, 40, (8, 6), generator=torch.Generator().manual_seed(0))
_LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAMA |= {"num_key_value_heads": 2, "vocab_size": 40, "use_cache": False}
CausalLM = transformers.AutoModelForCausalLM


def config_of(kind):
    if kind == "gpt2":
        return transformers.GPT2Config(vocab_size=40, n_positions=8, n_embd=16, n_layer=2, n_head=2, pad_token_id=0)
    if kind == "mixtral":
        return transformers.MixtralConfig(**_LLAMA, num_local_experts=11)
    return transformers.LlamaConfig(**_LLAMA, tie_word_embeddings=True)


def save(folder, kind, auto=CausalLM, dtype=torch.float32):
    """In several files. No weight has a value that an initializer would give it."""
    torch.manual_seed(0)
    model = auto.from_config(config_of(kind))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 10)
    model.to(dtype).save_pretrained(folder, max_shard_size="4KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return folder


def build(kind, auto=CausalLM, device="cpu", **lora):
    with torch.device(device):
        model = auto.from_config(config_of(kind))
    return with_lora(model, **lora) if lora else model


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


def fine_tune(worker, source, strategy):
    """LoRA from the meta device: the first weights, and those after two steps."""
    model = build("llama", device="meta", target_modules=["q_proj", "down_proj"])
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], 1.0)
    options = {"strategy": strategy, "warm_start": source, "directory": worker.folder / "run"}
    with paceline.Session(model, optimizer, **options) as session:
        first = session.state_dict()
        for (tokens,) in session.batches((TOKENS,), len(TOKENS), epochs=2):
            session.update(model(input_ids=tokens, labels=tokens).loss)
    return first, model.state_dict()
