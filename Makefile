PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-cuda test-peers lint docs benchmark benchmark-cuda

setup: .venv/installed
	@echo "BIMIM is installed. For its commands, run: source $(BIN)/activate"

# The compat mode puts the checkout on sys.path, so that a data directory named shards/ cannot hide the package.
.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]' --config-settings editable_mode=compat
	rm -rf bimim.egg-info  # a by-product that would hide the next install's commands
	touch $@

demo: setup
	$(BIN)/bimim demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/mkdocs build --strict

test: lint docs
	$(BIN)/python -m compileall -q bimim shards pretrain finetune  # for the subprocesses, even with PYTHONDONTWRITEBYTECODE
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# The CUDA targets install nothing, since GPU nodes are often offline. They use .venv if `make setup` made it.
CUDA_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
RESULTS ?= runs

test-cuda:
	@$(CUDA_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('error: make test-cuda needs a CUDA GPU, and torch finds none. make test runs on a CPU.')"
	mkdir -p $(RESULTS)
	bash -o pipefail -c 'BIMIM_TEST_DEVICE=cuda $(CUDA_PYTHON) -u -m pytest tests/cuda --verbose --numprocesses auto --maxprocesses 6 --dist worksteal | tee $(RESULTS)/test-cuda.log'

benchmark-cuda:
	$(CUDA_PYTHON) -m benchmarks.cuda --out $(RESULTS)/benchmark-cuda.json

test-peers: setup
	$(BIN)/python -m pip install torchgeo terratorch segmentation-models-pytorch
	$(BIN)/pytest tests/bimim/test_other_toolkits.py tests/bimim/test_reference_encoders.py

benchmark: setup
	$(BIN)/python -m benchmarks.pretraining
	$(BIN)/python -m benchmarks
