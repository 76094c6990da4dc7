"""Small models of `transformers`, with their dropout."""

from functools import partial

from zoo.case import Case, ids, mean_over_examples, numbers

WORDS = 30
SMALL = {
    "vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2,
    "max_position_embeddings": 16,
}  # fmt: skip


def built(name, recomputes=False, **options):
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(**options))
    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


def own_loss(model, words):
    return model(input_ids=words, labels=words).loss


def of_first_output(model, inputs):
    return mean_over_examples(lambda given: model(given)[0], inputs)


def text(name, **options):
    return Case(partial(built, name, use_cache=False, **options), ids(WORDS, 6), loss=own_loss, tolerance=1e-6)


def signal(name, *shape, **options):
    return Case(partial(built, name, **options), numbers(*shape), loss=of_first_output, tolerance=1e-6)


ARCHITECTURES = {
    "gpt2": text("GPT2LMHeadModel", vocab_size=WORDS, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0),
    "bert": text("BertForMaskedLM", **SMALL),
    "llama_recomputed": text("LlamaForCausalLM", recomputes=True, attention_dropout=0.1, **SMALL),
    "mixtral": text(
        "MixtralForCausalLM", num_key_value_heads=2, num_local_experts=4, output_router_logits=True,
        router_jitter_noise=0.1, experts_implementation="eager", **SMALL,
    ),
    "t5": text(
        "T5ForConditionalGeneration", vocab_size=WORDS, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2,
        decoder_start_token_id=0,
    ),
    "bart_with_layer_drop": text(
        "BartForConditionalGeneration", vocab_size=WORDS, d_model=16, encoder_layers=2, decoder_layers=2,
        encoder_ffn_dim=8, decoder_ffn_dim=8, encoder_layerdrop=0.4, decoder_layerdrop=0.4, max_position_embeddings=16,
    ),
    "vit": signal("ViTModel", 3, 8, 8, image_size=8, patch_size=4, hidden_dropout_prob=0.1, **SMALL),
    "resnet": signal("ResNetModel", 3, 16, 16, embedding_size=4, hidden_sizes=[8], depths=[1]),
    "wav2vec2": signal(
        "Wav2Vec2Model", 80, conv_dim=[4], conv_stride=[4], conv_kernel=[4], num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2, mask_time_length=2, mask_time_prob=0.3, layerdrop=0.3, **SMALL,
    ),
}  # fmt: skip
