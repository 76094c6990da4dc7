"""Runs the code in the README and the manual. `tests/project/test_manual.py` says how to add a block."""
