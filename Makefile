PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo lint check test benchmark

demo: $(VENV)/.package
	$(BIN)/python examples/train_clm.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The quick tests, for use while you work.
check: lint
	$(BIN)/pytest -q -n 2 -m 'not slow'

test: lint
	$(BIN)/pytest -q -n 2 --dist loadgroup

# make benchmark CORPUS=folder; benchmarks/make_corpus.py builds one.
benchmark: $(VENV)/.peers
	$(BIN)/python benchmarks/speed.py $(CORPUS)

# torch goes first: asked for along with the rest, pip may try a newer build of several GB.
$(VENV)/.package: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable '.[fast]'
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps mistral-common==1.13.1  # only for Mistral's vocabulary, which it holds
	touch $@

$(VENV)/.peers: $(VENV)/.dev benchmarks/requirements.txt
	$(PIP) --requirement benchmarks/requirements.txt
	touch $@
