PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo lint compiled test test-slow soak bench

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/demo-ready

# scikit-learn has the digits.
.venv/demo-ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable . scikit-learn
	touch $@

demo: .venv/demo-ready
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
	$(BIN)/pip install --quiet --no-deps torchrec==1.9.2 fbgemm-gpu-cpu==1.8.0  # TorchRec would bring the CUDA build.
	$(BIN)/python -m benchmarks

soak: setup
	PYTHONPATH=tests/support $(BIN)/python -m simulator --schedules 10000
	PYTHONPATH=tests/support $(BIN)/python -m simulator --cut --schedules 3000
	PYTHONPATH=tests/support $(BIN)/python -m simulator --silent --schedules 3000
	PYTHONPATH=tests/support $(BIN)/python -m simulator --resize --schedules 3000
	PYTHONPATH=tests/support $(BIN)/python -m faults.soak --faults 100

# On a machine with a GPU, with the PyTorch that it has and no network. Wheels for packages that it lacks go in .whl.
# Each part takes under 9 minutes, and the most important comes first.
GPU_PYTHON := PYTHONPATH=$(CURDIR)/src:$(CURDIR)/.whl/site:$$PYTHONPATH $(PYTHON)
GPU_TESTS := $(GPU_PYTHON) -m pytest -m "slow or not slow"

.PHONY: gpu gpu-ready gpu-nccl gpu-training gpu-strategies gpu-speed

gpu: gpu-nccl gpu-training gpu-speed gpu-strategies

gpu-ready:
	$(if $(wildcard .whl/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target .whl/site .whl/*.whl)
	$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('This PyTorch sees no GPU. Set PYTHON.')"

gpu-nccl: gpu-ready
	$(GPU_TESTS) -n 4 --dist loadgroup tests/collective/test_nccl.py

gpu-training: gpu-ready
	$(GPU_TESTS) tests/step/test_cuda.py tests/tensors/test_tree.py::test_gpu_tensors_arrive_on_the_cpu

gpu-strategies: gpu-ready
	$(GPU_TESTS) tests/backends/test_cuda_strategies.py

gpu-speed: gpu-ready
	$(GPU_PYTHON) -m benchmarks gpu
