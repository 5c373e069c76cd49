PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-backends test-gpu lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "swiftlite needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/grpo.py

# Idle OpenMP threads spin by default, which would starve the other workers.
test: $(INSTALLED)
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-backends: $(INSTALLED)
	$(BIN)/python -m tests.backends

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
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/images.py
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/replicas.py
