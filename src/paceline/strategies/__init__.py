"""The ways to share training. A strategy is the user's choice; its backend carries it out on a worker."""

from paceline.errors import UsageError
from paceline.protocol.options import parse_strategy
from paceline.strategies.allreduce import AllReduce
from paceline.strategies.base import Strategy
from paceline.strategies.hybrid import Hybrid
from paceline.strategies.local_updates import AccumulatedGradients, DiLoCo, ElasticAverage, ModelAverage
from paceline.strategies.parameter_server import Async, SyncReplicas

__all__ = [
    "AccumulatedGradients",
    "AllReduce",
    "Async",
    "DiLoCo",
    "ElasticAverage",
    "Hybrid",
    "ModelAverage",
    "Strategy",
    "SyncReplicas",
    "choose",
]

_BY_NAME: dict[str, type[Strategy]] = {
    kind.name: kind
    for kind in (AllReduce, SyncReplicas, Async, ModelAverage, ElasticAverage, AccumulatedGradients, DiLoCo, Hybrid)
}


def choose(given: Strategy | str | None, setting: str, servers: int) -> Strategy:
    """The script's, else the launcher's, else the default for this cluster."""
    if isinstance(given, Strategy):
        return given
    if not isinstance(given, str | None):
        raise UsageError(f"strategy is {given!r}. Use an instance such as paceline.Async(), or a name such as 'async'.")
    name, options = parse_strategy(given or setting or ("sync" if servers else "allreduce"))
    return _BY_NAME[name](**options)


def is_built_in(strategy: Strategy) -> bool:
    """Whether it trains as one of Paceline's own does, each of which comes to plain training in a lone process."""
    return strategy.name in _BY_NAME and type(strategy).backend is _BY_NAME[strategy.name].backend
