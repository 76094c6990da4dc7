"""A worker that trains the language model to the end of its tokens, under Paceline or DDP."""

import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import paceline
from benchmarks.link import text
from benchmarks.link.language_recipes import ENTRIES, HEAD_WIDTH, MODEL, STEPS, WARM_UP, Entry, Outcome
from benchmarks.link.relay import COUNTER
from benchmarks.scripts.gpt import LanguageModel, next_word_loss
from benchmarks.workloads import WORKERS


class Worker:
    """Both ways of training have the same model, optimizer, schedule and order of texts."""

    def __init__(self, entry: Entry, seed: int, counter: Path | None) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        self.entry, self.counter = entry, counter
        self.model = LanguageModel(MODEL, HEAD_WIDTH)
        for module in self.model.modules():
            if isinstance(module, nn.Linear):  # As GPT-2 does.
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), entry.rate, betas=(0.9, 0.99), fused=True)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / WARM_UP, (STEPS - step) / (STEPS - WARM_UP))
        )
        texts, self.held_out = (torch.from_numpy(part).long() for part in text.load(MODEL.length))
        # A smaller library than the tokens need is read again from its start.
        self.texts = texts[torch.arange(entry.steps * WORKERS * MODEL.batch) % len(texts)]

    def with_paceline(self) -> tuple[int, Outcome]:
        """An exchange adds to its own turn of the loop and to the next. The last one comes as the loop ends."""
        options = {"scheduler": self.scheduler, "strategy": self.entry.method}
        with paceline.Session(self.model, self.optimizer, next_word_loss, **options) as session:
            before, times, rounds = self._carried(), [time.monotonic()], [0, 0]
            for texts in session.batches(self.texts, MODEL.batch, shuffle=False):
                rounds.append(session.step(texts[:, :-1], texts[:, 1:]).global_step)
                times.append(time.monotonic())
            ended, carried = time.monotonic(), self._carried() - before
        turns = [later - earlier for earlier, later in pairwise(times)]
        usual = statistics.median(turns)
        added = sum(turn - usual for number, turn in enumerate(turns) if rounds[number + 2] != rounds[number])
        return session.cluster.index, Outcome(self._loss(), ended - times[0], added + ended - times[-1], carried)

    def with_ddp(self) -> tuple[int, Outcome]:
        """Exchanges have added what the same passes do not need when they send nothing."""
        dist.init_process_group("gloo")
        replica = DistributedDataParallel(self.model, gradient_as_bucket_view=True)
        batches = self.texts.split(MODEL.batch)[dist.get_rank() :: WORKERS]
        before, began = self._carried(), time.monotonic()
        for texts in batches:
            self._step(replica, texts)
        seconds, carried, loss = time.monotonic() - began, self._carried() - before, self._loss()
        began = time.monotonic()
        with replica.no_sync():
            for texts in batches[:100]:
                self._step(replica, texts)
        computing = (time.monotonic() - began) * len(batches) / len(batches[:100])
        return dist.get_rank(), Outcome(loss, seconds, seconds - computing, carried)

    def _step(self, replica: nn.Module, texts: Tensor) -> None:
        self.optimizer.zero_grad()
        next_word_loss(replica(texts[:, :-1]), texts[:, 1:]).backward()
        self.optimizer.step()
        self.scheduler.step()

    @torch.no_grad()
    def _loss(self) -> float:
        parts = self.held_out.split(256)
        return statistics.mean(next_word_loss(self.model(part[:, :-1]), part[:, 1:]).item() for part in parts)

    def _carried(self) -> int:
        return COUNTER.unpack(self.counter.read_bytes())[0] if self.counter else 0


if __name__ == "__main__":
    name, folder, seed, *counter = sys.argv[1:]
    worker = Worker(ENTRIES[name], int(seed), Path(counter[0]) if counter else None)
    index, outcome = worker.with_ddp() if ENTRIES[name].method == "ddp" else worker.with_paceline()
    (draft := Path(folder, f"{index}.draft")).write_bytes(msgspec.json.encode(outcome))
    draft.replace(draft.with_suffix(".json"))
    time.sleep(60)  # The harness takes an exit for a failure, and ends the job once all have reported.
