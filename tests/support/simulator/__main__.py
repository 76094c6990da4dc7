"""The soak, and the trace of one schedule."""

import argparse
import sys
from collections import Counter, defaultdict

from simulator import scenario
from simulator.soak import soak
from simulator.world import World


def main():
    parser = argparse.ArgumentParser(prog="python -m simulator")
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="trace this schedule alone")
    parser.add_argument("--cut", action="store_true", help="only cut models with replicas or copies")
    parser.add_argument("--silent", action="store_true", help="with wrong gradients and flipped weights")
    parser.add_argument("--resize", action="store_true", help="with servers that join and leave")
    options = parser.parse_args()
    draw = scenario.draw_cut if options.cut else scenario.draw_silent if options.silent else scenario.draw
    draw = scenario.draw_resized if options.resize else draw
    if options.seed is not None:
        World(options.seed, trace=print, draw=draw).run()
        return 0
    outcome = soak(range(options.first, options.first + options.schedules), draw=draw)
    kinds, points = Counter(), defaultdict(Counter)
    for (kind, role, at), number in outcome.faults.items():
        kinds[kind] += number
        points[role][at] += number
    for title, counts in [("faults", kinds), *sorted(points.items())]:
        print(f"{title}: {counts.total()} ({', '.join(f'{key} {n}' for key, n in counts.most_common())})")
    for seed, error in outcome.failures.items():
        print(f"seed {seed}: {type(error).__name__}: {error}")
    print(
        f"{options.schedules} schedules, {len(outcome.failures)} failed; "
        f"workers decided {outcome.planned_steps} times under a plan; "
        f"{outcome.lost_models} ended in the error for a model that has no copy or checkpoint"
    )
    return int(bool(outcome.failures))


if __name__ == "__main__":
    sys.exit(main())
