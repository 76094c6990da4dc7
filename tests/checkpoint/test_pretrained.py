"""A warm start from a Hugging Face folder gives the model that `from_pretrained` and PEFT give."""

import json
import shutil
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import paceline
from maths.jobs import Job, Layout
from paceline import CheckpointError, Hybrid, MismatchError, UsageError, WarmStart
from zoo.pretrained import TOKENS, CausalLM, build, fine_tune, logits, save, with_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
Classifier = transformers.AutoModelForSequenceClassification
LORA = {"target_modules": ["q_proj", "embed_tokens"]}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), "llama")


def started(model, source=None):
    """After a Session has given the model its first weights."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with paceline.Session(model, optimizer, strategy=Hybrid(shard=True), warm_start=source):
        return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("kind", "saved_as"), [("gpt2", transformers.AutoModel), ("llama", CausalLM), ("mixtral", CausalLM)]
)
def test_a_folder_loads_as_from_pretrained_does(tmp_path, kind, saved_as, device):
    """GPT-2's lacks the prefix, Llama's the tied head and the rotary buffers, and Mixtral's has experts to join."""
    expected = CausalLM.from_pretrained(save(tmp_path, kind, saved_as))
    model = started(build(kind, device=device), tmp_path)
    assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert_close(logits(model), logits(expected))


def test_a_base_model_inside_another_takes_its_part_of_a_folder(llama):
    model = nn.ModuleDict({"body": build("llama", transformers.AutoModel, **LORA), "head": nn.Linear(2, 2)})
    report = WarmStart(llama / "model.safetensors.index.json", rename={"body": ""}).apply(model)
    assert report.unused == []
    assert_close(model["body"].unload().state_dict(), transformers.AutoModel.from_pretrained(llama).state_dict())


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("options", [{}, {"init_lora_weights": "gaussian"}, {"modules_to_save": ["lm_head", "norm"]}])
def test_lora_starts_as_the_pretrained_model(llama, device, options):
    model = build("llama", device=device, **LORA, **options)
    before = {name: p.clone() for name, p in model.named_parameters() if "lora_" in name and device == "cpu"}
    weights = started(model, llama).state_dict()
    assert_close(logits(model), logits(CausalLM.from_pretrained(llama)))
    assert_close({name: weights[name] for name in before}, before)
    for name, expected in build("llama", **LORA, **options).state_dict().items():
        if "lora_" in name:
            assert 0.4 * expected.std() <= weights[name].std() <= 2.5 * expected.std(), name


def test_a_new_head_stays_fresh_and_its_trained_copy_equals_it(llama):
    model = started(build("llama", Classifier, "meta", task_type="SEQ_CLS", **LORA), llama)
    score = model.base_model.model.score
    assert torch.equal(score.modules_to_save["default"].weight, score.original_module.weight)


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_other_adapters_start_from_the_meta_device(llama, config):
    model = started(peft.get_peft_model(build("llama", device="meta"), config), llama)
    expected = peft.get_peft_model(CausalLM.from_pretrained(llama), config).state_dict()
    expected = {name: value for name, value in expected.items() if not name.startswith("prompt_encoder")}
    assert_close({name: model.state_dict()[name] for name in expected}, expected)


def test_lora_starts_from_a_file_with_adapters_on_other_layers(llama, tmp_path):
    torch.save(with_lora(CausalLM.from_pretrained(llama), target_modules=["v_proj"]).state_dict(), tmp_path / "old.pt")
    model = started(build("llama", **LORA), tmp_path / "old.pt")
    assert_close(logits(model), logits(CausalLM.from_pretrained(llama)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"trainable_token_indices": [1]}, "trainable tokens"),
    ],
)
def test_an_adapter_that_is_computed_from_the_base_weights_is_refused(llama, options, cause):
    with pytest.raises(MismatchError, match=f"with {cause}.*get_peft_model afterwards"):
        WarmStart(llama).apply(build("llama", target_modules=["q_proj"], **options))


def test_an_adapter_whose_values_the_meta_device_has_lost_is_refused():
    with pytest.raises(UsageError, match=r"an adapter with use_dora=True cannot.*from_pretrained"):
        started(build("llama", device="meta", target_modules=["q_proj"], use_dora=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_a_buffer_that_no_file_has_and_nothing_initializes_is_refused(dtype):
    with torch.device("meta"):
        model = nn.Linear(2, 2)
        model.register_buffer("mask", torch.ones(2, 2, dtype=dtype).tril(), persistent=False)
    with pytest.raises(UsageError, match=r'mask is a buffer on the meta device.*device="cpu"'):
        started(model)


def test_a_folder_that_cannot_give_the_pretrained_model_is_refused(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "copy")
    index_file, name = folder / "model.safetensors.index.json", "model.norm.weight"
    index = json.loads(index_file.read_text())
    file = folder / index["weight_map"].pop(name)
    save_file({key: value.clone() for key, value in load_file(file).items() if key != name}, file)
    with pytest.raises(CheckpointError, match=f"{file.name} lacks {name}"):
        WarmStart(folder).apply(build("llama"))

    index_file.write_text(json.dumps(index))
    with pytest.raises(MismatchError, match=f"lacks {name}, so.*`exclude`"):
        WarmStart(folder).apply(build("llama", Classifier))
    assert WarmStart(folder, exclude=name).apply(build("llama", Classifier)).missing == ["score.weight"]

    (folder / min(index["weight_map"].values())).unlink()
    with pytest.raises(CheckpointError, match=r"lacks model-00001.*Download"):
        WarmStart(folder).apply(build("llama"))

    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    with pytest.raises(CheckpointError, match=r"quantized.*from_pretrained"):
        WarmStart(folder).apply(build("llama"))


@pytest.mark.slow
def test_lora_on_shards_trains_from_the_meta_device_as_in_one_process(tmp_path):
    source = save(tmp_path / "llama", "llama", dtype=torch.bfloat16)
    job = Job(Layout(2), {"shard": partial(fine_tune, source=source, strategy=Hybrid(shard=True))}, tmp_path)
    results = job.results("shard")
    plain = with_lora(CausalLM.from_pretrained(source, dtype=torch.float32), target_modules=["q_proj", "down_proj"])
    first = results[0][0]
    plain.load_state_dict({name: value for name, value in first.items() if "lora_A" in name}, strict=False)
    assert_close(dict(first), dict(plain.state_dict()), atol=0, rtol=0)
    optimizer = torch.optim.SGD(plain.parameters(), 1.0)
    for _ in range(2):
        optimizer.zero_grad()
        plain(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    for weights in (*(last for _, last in results), paceline.load_weights(tmp_path / "shard/run")):
        assert_close(dict(weights), dict(plain.state_dict()))
