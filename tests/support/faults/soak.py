"""Strikes real jobs with seeded faults until enough have fallen, and checks every job's result."""

import argparse
import os
import re
import secrets
import tempfile
from collections import Counter
from pathlib import Path

from faults.job import Job
from leftovers import marked

JOBS = [
    ("allreduce", "--workers 3", "worker+coordinator"),
    ("sync", "--workers 2 --servers 1", "worker+ps+coordinator"),
    ("async", "--workers 2 --servers 1", "worker+ps+coordinator"),
]
FAULTS_IN_A_JOB = 17


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    token = os.environ["TEST_MARK"] = secrets.token_hex(8)
    struck, seed = Counter(), arguments.seed
    while struck.total() < arguments.faults:
        strategy, layout, roles = JOBS[seed % len(JOBS)]
        chaos = f"kill,freeze,steps=17,count={FAULTS_IN_A_JOB},roles={roles},seed={seed}"
        flags = [*layout.split(), "--strategy", strategy, "--lease", "1.5", "--chaos", chaos]
        with tempfile.TemporaryDirectory() as folder:
            job = Job(Path(folder)).run(flags, epochs=32, pause=0.1, timeout=900)
            job.assert_unharmed(workers=tuple(range(int(flags[1]))), exact=strategy != "async")
        assert not marked(token), "processes were left"
        struck.update(re.findall(r"chaos: (killed \w+|froze \w+)", job.output))
        seed += 1
    print(f"{struck.total()} faults in {seed - arguments.seed} jobs, no result changed: {dict(struck)}")


if __name__ == "__main__":
    main()
