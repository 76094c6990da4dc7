"""Runs the code in the README and the manual. `tests/test_manual.py` says how to add a block."""
