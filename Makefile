PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS ?= constraints.txt
PIP := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)

.PHONY: demo docs lint check test test-gpu test-oldest test-sanitized quick-tests benchmark

demo: $(VENV)/.engine
	$(BIN)/python examples/train_clm.py

# The manual as a site, in site/. A broken link or anchor is an error.
docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo "To read and search it, run: $(BIN)/mkdocs serve"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The quick tests, for use while you work.
check: lint quick-tests

quick-tests: $(VENV)/.dev $(VENV)/.engine
	$(BIN)/pytest -q -n 2 -m 'not slow'

test: lint docs $(VENV)/.trl $(VENV)/.deepspeed $(VENV)/.engine
	$(BIN)/pytest -q -n 2 --dist loadgroup

# The checks that need a GPU. With CORPUS=folder, also the time of a training step.
test-gpu: $(VENV)/.dev $(VENV)/.engine
	$(BIN)/pytest -q -rs tests/gpu
	$(if $(CORPUS),$(BIN)/python benchmarks/gpu_step.py $(CORPUS))

# The quick tests, in an environment of their own with the oldest versions that are admitted.
test-oldest:
	$(MAKE) quick-tests VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

# The tests of the C code, with a copy of it that checks every use of memory. It needs gcc.
test-sanitized: $(VENV)/.dev
	CC='gcc -g -fsanitize=address,undefined -fno-sanitize-recover=all' $(PIP) --no-deps --upgrade --target build/sanitized .
	cd build/sanitized && PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/python -m pytest -q -s $(addprefix $(CURDIR)/tests/blocks/,test_built_in_engine.py test_compiled.py)

# make benchmark CORPUS=folder; benchmarks/make_corpus.py builds one.
benchmark: $(VENV)/.peers $(VENV)/.engine
	$(BIN)/python benchmarks/speed.py $(CORPUS)

# torch goes first: asked for along with the rest, pip may try a newer build of several GB.
$(VENV)/.package: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable .
	touch $@

# Installing compiles the C files, so a change of one needs another install.
$(VENV)/.engine: $(VENV)/.package $(wildcard streampack/compiled/*.[ch] streampack/compiled/*/*.[ch])
	$(PIP) --no-deps --editable .
	touch $@

# The reference is read from the source, so this needs neither streampack nor torch.
$(VENV)/.docs: docs/requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --requirement docs/requirements.txt
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps mistral-common==1.13.1  # only for Mistral's vocabulary, which it holds
	touch $@

# Not in the extra `dev`: TRL needs newer versions than the oldest, and torchtitan asks for older ones than ours, and for
# CUDA. So that comes without its dependencies, and then only with those that its tests import.
$(VENV)/.trl: $(VENV)/.dev
	$(PIP) trl
	$(PIP) --no-deps torchtitan absl-py array-record attn-gym etils grain portpicker spmd-types torch-remat
	touch $@

# In a folder of its own: Accelerate would otherwise import it in every test.
$(VENV)/.deepspeed: $(VENV)/.dev
	$(PIP) --no-deps --no-build-isolation --upgrade --target $(VENV)/deepspeed deepspeed einops hjson msgpack py-cpuinfo
	touch $@

$(VENV)/.peers: $(VENV)/.dev benchmarks/requirements.txt
	$(PIP) --requirement benchmarks/requirements.txt
	touch $@
