"""The frameworks' other features work as they do in the stock ones, and those that cannot are refused by name."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import IterableDataset

import paceline
from frameworks import common
from frameworks.job import alone, assert_near, one_line
from paceline.adapters import versions


class Stream(IterableDataset):
    def __iter__(self):
        return iter(common.texts())


def early_stopping(framework):
    if framework == "trainer":
        from transformers import EarlyStoppingCallback

        options = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "save_strategy": "epoch"}
        return options | {"num_train_epochs": 6, "callbacks": [EarlyStoppingCallback(2, 10.0)]}
    from lightning.pytorch.callbacks import EarlyStopping

    return {"max_epochs": 6, "callbacks": [EarlyStopping("score", min_delta=10, patience=2)]}


CASES = [
    ("trainer", early_stopping),
    ("trainer", lambda _: {"max_steps": 9, "eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True}),
    ("trainer", lambda _: {"label_smoothing_factor": 0.1, "include_num_input_tokens_seen": "non_padding"}),
    ("lightning", early_stopping),
    ("lightning", lambda _: {"max_steps": 9, "val_check_interval": 2}),
    ("lightning", lambda _: {"limit_train_batches": 4, "gradient_clip_algorithm": "value", "gradient_clip_val": 0.01}),
    ("lightning", lambda _: {"data": Stream(), "max_steps": 11}),
]


@pytest.mark.parametrize(("framework", "options"), CASES)
def test_on_two_slices_it_is_the_stock_framework(tmp_path, framework, options):
    expected = alone(framework, tmp_path / "stock", **options(framework))
    assert_near(alone(framework, tmp_path / "own", **options(framework), **one_line(framework, slices=2)), expected)


@pytest.mark.parametrize("has_class_weights", [False, True])
def test_an_own_compute_loss_counts_by_what_it_divides_by(tmp_path, has_class_weights):
    import transformers

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs, weights = model(**inputs), torch.arange(32.0).double()
        weighted = F.cross_entropy(outputs.logits[:, 0], inputs["labels"][:, 1], weights)
        loss = weighted if has_class_weights else outputs.loss
        return (loss, outputs) if return_outputs else loss

    stock = type("Stock", (transformers.Trainer,), {"compute_loss": compute_loss})
    own = type("Own", (paceline.transformers.Trainer, stock), {})
    expected = alone("trainer", tmp_path / "stock", kind=stock)
    assert_near(alone("trainer", tmp_path / "own", 2, kind=own, gradient_accumulation_steps=4), expected)


@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_a_finished_run_that_is_started_again_writes_nothing_more(tmp_path, framework, caplog):
    first, again = (alone(framework, tmp_path, **one_line(framework, directory=tmp_path / "run")) for _ in range(2))
    assert_near((again[0], again[2][0]), (first[0], first[2][0]))
    assert len(again[2][1]) == len(first[2][1]) + (framework == "trainer")  # Its summary
    assert "had finished, so nothing was trained" in caplog.text


@pytest.mark.parametrize("limit", [1.0, 4])
def test_more_epochs_do_not_end_the_last_one_again(tmp_path, limit):
    from lightning.pytorch.callbacks import LambdaCallback

    ended = []
    noting = LambdaCallback(
        on_train_epoch_end=lambda trainer, _: ended.append((trainer.current_epoch, trainer.global_step))
    )
    for epochs in (2, 2, 3):
        own = one_line("lightning", directory=tmp_path / "run")
        alone("lightning", tmp_path, max_epochs=epochs, limit_train_batches=limit, callbacks=[noting], **own)
    assert ended == [(epoch, (epoch + 1) * (4 if limit == 4 else 6)) for epoch in range(3)]


def test_a_script_that_never_reads_sync_gradients_is_told_of_its_further_turns():
    accelerator, model = paceline.accelerate.Accelerator(cpu=True, paceline={"slices": 2}), torch.nn.Linear(2, 1)
    loader = torch.utils.data.DataLoader(torch.ones(8, 2), 4)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
    with pytest.warns(paceline.PacelineWarning, match="never reads"):
        for inputs in loader:
            accelerator.backward(model(inputs).mean())
            optimizer.step()
    accelerator.end_training()


def test_a_stream_under_the_trainer(tmp_path):
    options = {"data": Stream(), "max_steps": 15}
    weights, *_ = alone("trainer", tmp_path / "own", 4, gradient_accumulation_steps=2, **options, **one_line("trainer"))
    assert_near(weights, alone("trainer", tmp_path / "stock", **options)[0])


@pytest.mark.parametrize("name", ["Seq2SeqTrainer", "SFTTrainer"])
def test_a_subclass_of_the_trainer_works_with_ours_before_it(tmp_path, name):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(32)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="0", pad_token="0", bos_token="0"
    )
    data = datasets.Dataset.from_list([{"input_ids": text["input_ids"].tolist()} for text in common.texts()])
    stock, arguments, more = trl.SFTTrainer, trl.SFTConfig, {}
    if name == "Seq2SeqTrainer":
        stock, arguments = transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments
        more = {"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)}

    def train(kind, batch):
        args = arguments(
            tmp_path / str(batch), per_device_train_batch_size=batch, gradient_accumulation_steps=8 // batch,
            learning_rate=0.01, adam_epsilon=1e-2, max_steps=6, use_cpu=True, bf16=False, disable_tqdm=True,
        )  # fmt: skip
        kind(model := common.model(), args, train_dataset=data, processing_class=tokenizer, **more).train()
        return model.state_dict()

    assert_near(train(type("Mine", (paceline.transformers.Trainer, stock), {}), 2), train(stock, 8))


@pytest.mark.parametrize(
    ("framework", "options", "own", "text"),
    [
        ("trainer", {"auto_find_batch_size": True}, {}, "auto_find_batch_size"),
        ("trainer", {}, {"clip_norm": 1}, "'clip_norm', which the framework has a setting"),
        ("accelerate", {}, {"slice": 2}, "'slice', which a Session does not have"),
        ("lightning", {"accumulate_grad_batches": 2, "limit_train_batches": 3}, {}, "a multiple of"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, framework, options, own, text):
    with pytest.raises(paceline.UsageError, match=text):
        alone(framework, tmp_path, **options, **one_line(framework, **own))


def test_another_way_to_distribute_is_refused(monkeypatch):
    from paceline.lightning.strategy import adopted

    with pytest.raises(paceline.UsageError, match="The strategy fsdp distributes"):
        adopted({"strategy": "fsdp"})
    with pytest.raises(paceline.UsageError, match=r"fsdp_plugin distributes.*Hybrid"):
        paceline.accelerate.Accelerator(fsdp_plugin=object())
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "True")
    with pytest.raises(paceline.UsageError, match="ACCELERATE_USE_DEEPSPEED"):
        paceline.accelerate.Accelerator()


def test_accumulating_by_hand_under_accelerate_is_refused():
    accelerator, model = paceline.accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 1)
    loader = torch.utils.data.DataLoader(torch.ones(8, 2), 2)
    model, _, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
    with pytest.raises(paceline.UsageError, match="still in"):
        for inputs in loader:
            accelerator.backward(model(inputs).mean())
    accelerator.session.abandon()


def test_the_extras_pin_what_the_adapters_take_and_another_version_is_refused(monkeypatch):
    extras = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for package, (least, beyond) in versions.SUPPORTED.items():
        pin = f"{package}>={least[0]}.{least[1]},<{beyond[0]}.{beyond[1]}"
        assert pin in extras["optional-dependencies"][package]
    monkeypatch.setattr(versions, "version", lambda _: "4.57.1")
    with pytest.raises(ImportError, match=r"needs transformers 5\.27, and transformers 4\.57\.1 is installed"):
        versions.require("transformers", "transformers")


def test_a_stock_script_without_the_flag_is_told_of_it(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "def main():\n    from accelerate import Accelerator\n    Accelerator()\n"
    )
    done = subprocess.run([sys.executable, "-m", "paceline", "run", script], capture_output=True, text=True, timeout=60)
    assert "uses Accelerate. To train it through Paceline, add --adopt" in done.stderr
