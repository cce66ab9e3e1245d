PYTHON ?= python3
BIN := .venv/bin
ARGS ?=

.PHONY: train test test-all gpu lint site wheel

train: .venv/.required
	$(BIN)/python tools/train.py $(ARGS)

# Whole files go to each worker: the tests of one file share their processes.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile

test: .venv/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-all: test
	$(PYTEST) -m slow $(ARGS)

gpu: .venv/.dev
	$(BIN)/python tools/benchmark.py --device cuda --tests $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

site: .venv/.dev
	PATH=$(BIN):$$PATH mkdocs build

wheel: .venv/.dev
	$(BIN)/python -m build

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.required: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

# The tests use nnU-Net's losses and its network, which need none of its many dependencies.
.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	$(BIN)/pip install --no-deps nnunetv2 dynamic-network-architectures
	touch $@ .venv/.required
