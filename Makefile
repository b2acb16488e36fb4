PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc kernels -type f) CMakeLists.txt setup.py

.PHONY: install demo quick test lint docs clients bench gpu-suite

install: .venv/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

# torch goes first and alone, so that no other requirement picks its build.
.venv/torch: | $(BIN)/python
	$(BIN)/pip install --no-compile torch==2.13.0
	touch $@

# Only what routing needs.
.venv/routing: pyproject.toml $(NATIVE) .venv/torch
	$(BIN)/pip install --no-compile -e .
	touch $@

# pip would compile the bytecode on one core. Like pip, we let pass the files that are written for
# another Python.
.venv/installed: pyproject.toml $(NATIVE) .venv/torch
	$(BIN)/pip install --no-compile -e ".[dev]"
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x /tests/ .venv/lib || true
	touch .venv/routing $@

demo: .venv/routing
	@sh examples/demo.sh $(BIN)/dllm-fast

# With no bytecode, every process that a test starts would compile the package and the tests again.
# Inductor would start a pool of compilers, and try each of the CPU's instruction sets in a new
# process that imports torch.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	TORCHINDUCTOR_COMPILE_THREADS=1 TORCHINDUCTOR_VEC_ISA_OK=1 \
	$(BIN)/python -m pytest -n 2 --dist worksteal

quick: install
	$(PYTEST) -q -r fE -m "not slow and not gpu"

test: install
	$(PYTEST)

docs: install
	$(BIN)/python -m tools.reference > docs/api.md
	$(BIN)/python -m tools.commands > docs/commands.md

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The clients bring an openai and a tokenizers of their own, and need no torch.
.venv/clients/installed: | $(BIN)/python
	$(PYTHON) -m venv .venv/clients
	.venv/clients/bin/pip install --no-compile dspy instructor langchain-openai litellm
	touch $@

clients: install .venv/clients/installed
	PYTHONDONTWRITEBYTECODE= .venv/clients/bin/python tools/clients.py $(BIN)/python

# `ONLY="rivals overhead"` picks benchmarks, and `OUT=PATH` stores the figures.
bench: install
	$(BIN)/python -m benchmarks $(if $(ONLY),--only $(ONLY)) $(if $(OUT),--out "$(OUT)")

# No network. With no .venv, this builds for the Python and torch that the machine has.
GPU_SUITE := -m benchmarks --device cuda --only $(or $(ONLY),gpu-suite) \
	--out "$(or $(OUT),benchmarks/results/benchmarks.json)"
ifneq ($(wildcard .venv/installed),)
gpu-suite: install
	$(BIN)/python $(GPU_SUITE)
else
gpu-suite:
	$(PYTHON) -m pip install --no-build-isolation --no-deps -e .
	$(PYTHON) $(GPU_SUITE)
endif
