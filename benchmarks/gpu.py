"""ResNet-50 on one GPU: a lone Session against a plain loop, and two workers that share the GPU against DDP.

Run it with `python -m benchmarks.gpu`. It needs Transformers and none of the other peers.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import ResNetConfig, ResNetForImageClassification

import paceline

BATCH, WARM_UP, STEPS, ROUNDS = 128, 8, 20, 3


def _build() -> tuple[nn.Module, torch.optim.Optimizer, Tensor, Tensor]:
    torch.manual_seed(paceline.Cluster.detect().index)
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9, fused=True)
    return model, optimizer, torch.randn(BATCH, 3, 224, 224, device="cuda"), torch.randint(1000, (BATCH,)).cuda()


def _rate(step: Callable[[], object]) -> float:
    for _ in range(WARM_UP):
        step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    torch.cuda.synchronize()
    return STEPS * BATCH / (time.perf_counter() - start)


def _plain(wrap: Callable[[nn.Module], nn.Module] = lambda model: model) -> float:
    model, optimizer, images, labels = _build()
    model = wrap(model)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            F.cross_entropy(model(images).logits, labels).backward()
        optimizer.step()

    return _rate(step)


def _session(strategy: str) -> float:
    model, optimizer, images, labels = _build()
    with paceline.Session(model, optimizer, strategy=strategy, precision="bf16") as session:
        return _rate(lambda: session.update(F.cross_entropy(model(images).logits, labels)))


def _rounds(entries: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
    rounds = [{name: entry() for name, entry in entries.items()} for _ in range(ROUNDS)]
    return {name: [rates[name] for rates in rounds] for name in entries}


def _worker(folder: str) -> dict[str, list[float]]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=paceline.Cluster.detect().index, world_size=2)
    ddp = partial(_plain, partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True))
    rates = _rounds({"ddp": ddp} | {name: partial(_session, name) for name in ("allreduce", "sync", "async")})
    dist.destroy_process_group()
    return rates


def main() -> None:
    alone = _rounds({"plain": _plain, "session": partial(_session, "allreduce")})
    with tempfile.TemporaryDirectory() as folder:
        first, second = paceline.launch(_worker, folder, workers=2, servers=1, max_restarts=0)
    together = {name: [a + b for a, b in zip(first[name], second[name], strict=True)] for name in first}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; examples a second")
    for rates in (alone, together):
        peer = statistics.median(next(iter(rates.values())))
        for name, values in rates.items():
            median = statistics.median(values)
            print(f"{name:<10} {median:7,.0f} ({min(values):,.0f} to {max(values):,.0f})  {median / peer:.2f}")


if __name__ == "__main__":
    main()
