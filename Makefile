PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --quiet --constraint constraints.txt
VENV := .venv/pyvenv.cfg
INSTALLED := .venv/.installed
INSTALLED_FOR_DEMO := .venv/.installed-for-demo

# Without bytecode, every process that a test starts would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-backends test-gpu lint bench

install: $(INSTALLED)

$(VENV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "swiftlite needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(VENV)
	$(PIP) --editable '.[dev]'
	touch $@ $(INSTALLED_FOR_DEMO)

# The demo imports a small part of these packages, so compiling them all would take longer than it saves.
$(INSTALLED_FOR_DEMO): pyproject.toml constraints.txt | $(VENV)
	$(PIP) --no-compile --editable .
	touch $@

demo: $(INSTALLED_FOR_DEMO)
	$(BIN)/python examples/grpo.py

# The workers already fill the cores, so each has one thread. A test that asks for more must not leave them spinning.
test: export OMP_NUM_THREADS := 1
test: export OMP_WAIT_POLICY := passive
test: export PYTHONPATH := $(CURDIR)/tests/backends/startup
test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# All suites, or those of SUITES="vllm server".
test-backends: $(INSTALLED)
	$(BIN)/python -m tests.backends $(SUITES)

# In the caller's own environment, which has the CUDA build of torch.
test-gpu:
	$(PYTHON) -m tests.gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m tests.backends vllm -- benchmarks/rollout.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/sync.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/trl_generation.py
	$(BIN)/python -m tests.backends ms-swift-training -- benchmarks/ms_swift_generation.py
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/images.py
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/replicas.py
