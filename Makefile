PYTHON ?= $(if $(filter Windows_NT,$(OS)),python,python3)
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
READY := .venv/.ready

.PHONY: mnist test test-slow lint manual benchmark gpu

# Flags go in ARGS: make mnist ARGS="--data data --download"
mnist: $(READY)
	$(BIN)/torch-bayes mnist $(ARGS)

test: lint manual
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m slow $(ARGS)
	$(BIN)/pytest --pretend-cuda $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds build/site/index.html, and fails on a broken link.
manual: $(READY)
	$(BIN)/mkdocs build --strict

benchmark: $(READY)
	$(BIN)/python -m pip install --quiet --editable ".[benchmarks]"
	$(BIN)/python -W ignore::FutureWarning benchmarks/step_time.py $(ARGS)
	$(BIN)/python benchmarks/whole_models.py
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/monitor_cost.py
	$(BIN)/python benchmarks/choosing.py
	$(BIN)/python benchmarks/store_memory.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/laplace_speed.py
	$(BIN)/python benchmarks/laplace_memory.py
	$(BIN)/python benchmarks/laplace_outputs.py
	$(BIN)/python benchmarks/hmc_speed.py
	$(BIN)/python benchmarks/hmc_memory.py
	$(BIN)/python benchmarks/hmc_chains.py
	$(BIN)/python benchmarks/sgld_chains.py
	$(BIN)/python benchmarks/infinite_speed.py
	$(BIN)/python benchmarks/branin.py

# Needs an NVIDIA GPU: the tests that otherwise skip, the timings, and MNIST's paper preset.
JAX ?= jax[cuda13]
DATA ?= data
gpu: $(READY)
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/python -m pip install --quiet --editable ".[benchmarks]" "$(JAX)"
	$(BIN)/pytest $(ARGS)
	$(BIN)/pytest -m slow tests/devices
	$(BIN)/python benchmarks/gpu_update.py
	$(BIN)/python benchmarks/sgld_chains.py --device cuda
	$(BIN)/python benchmarks/hmc_chains.py --device cuda
	$(BIN)/torch-bayes mnist --preset paper --device cuda --data $(DATA) --download

# An environment holds absolute paths, so one that was moved, or lost its Python, is stale too.
ifneq ($(shell $(BIN)/python -c "print(open('$(READY)').read().strip())" 2>/dev/null),$(CURDIR))
.PHONY: $(READY)
FRESH := $(if $(wildcard $(READY)),--clear)
endif

$(READY): setup.cfg pyproject.toml
	@$(PYTHON) -c "import sys; sys.exit('Python 3.11 or later is needed: set PYTHON=...' if sys.version_info < (3, 11) else 0)"
	$(PYTHON) -m venv $(FRESH) .venv
	$(BIN)/python -m pip install --editable ".[recipes,dev]"
	echo "$(CURDIR)" > $@
