PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo lint compiled test test-slow soak bench

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/paceline run --workers 2 --servers 1 examples/digits.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests start hundreds of processes, which would each compile the source where Python may not cache it.
compiled: setup
	$(BIN)/python -m compileall -q src

# Two files at a time, since many tests spend their time waiting or on one core.
test: compiled
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: compiled
	$(BIN)/pytest -n 2 --dist loadfile -m slow

bench: setup
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/pip install --quiet --no-deps tf-keras  # It would put the full TensorFlow over the CPU build.
	$(BIN)/python -m benchmarks

soak: setup
	PYTHONPATH=tests $(BIN)/python -m simulator --schedules 10000
	PYTHONPATH=tests $(BIN)/python -m faults.soak --faults 100
