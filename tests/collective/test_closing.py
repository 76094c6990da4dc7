"""A process group that is given up in the middle of a collective neither hangs, spins nor ends its process."""

import subprocess
import sys

from faults import closing_groups


def test_all_of_gloos_threads_end_whichever_rank_is_lost_or_late():
    done = subprocess.run([sys.executable, "-P", closing_groups.__file__], capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr[-3000:]
