"""Runs cases of `alone`, `outside` and `tables` by name, and writes each one's traceback, or nothing: FOLDER CASE..."""

import sys
import time
import traceback
from pathlib import Path

import pytest

from keras_jobs import alone, outside, tables

root = Path(sys.argv[1])
for name in sys.argv[2:]:
    (root / name).mkdir()
    began, outcome = time.process_time(), ""
    try:
        (vars(alone) | vars(outside) | vars(tables))[name](root / name)
    except (Exception, pytest.fail.Exception):
        outcome = traceback.format_exc()
    (root / f"{name}.txt").write_text(outcome)
    print(f"{name}: {time.process_time() - began:.1f} s\n{outcome}", flush=True)
