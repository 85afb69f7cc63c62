# Each target sets up its own environment, one for each version of torch.
TORCH ?= 2.16.0
PYTHON ?= python3
VENV := .venv-$(TORCH)
BIN := $(VENV)/bin
CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')
# uv installs no bytecode, so each new process would compile torch's sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow sweep census lint format bench gpu

demo: $(VENV)/ready
	$(BIN)/python -m fused_gather demo

test: $(VENV)/ready
	$(BIN)/python -m pytest -m 'not slow' $(ARGS)

test-slow: $(VENV)/ready
	$(BIN)/python -m pytest -m slow $(ARGS)

sweep: $(VENV)/ready
	$(BIN)/python -m tests.sweep.run $(ARGS)

census: $(VENV)/ready
	$(BIN)/python -m tests.census $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

bench: $(VENV)/ready
	$(BIN)/python -m bench.collective
	$(BIN)/python -m bench.host
	$(BIN)/python -m bench.one_rank
	$(BIN)/python -m bench.pipelines
	$(BIN)/python -m bench.training
	$(BIN)/python -m bench.generation
	$(BIN)/python -m bench.attention
	$(BIN)/python -m bench.agreement
	$(BIN)/python -m bench.vae
	$(BIN)/python -m tests.stand_in $(BIN)/python -m bench.lengths
	$(BIN)/python -m tests.stand_in $(BIN)/python -m bench.eager
	$(BIN)/python -m tests.stand_in $(BIN)/python -m bench.memory
	$(BIN)/python -m tests.stand_in $(BIN)/python -m bench.long
	$(BIN)/python -m tests.stand_in $(BIN)/python -m bench.vae --memory

# Installs nothing, so needs no network: PYTHON must have torch, wrapt, pytest, cmake and ninja.
gpu:
	$(PYTHON) -m tests.gpu $(ARGS)

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet uv
ifneq ($(findstring +cpu,$(TORCH)),)
	$(BIN)/pip install --quiet torch==$(TORCH) || \
	  $(BIN)/pip install --quiet torch==$(TORCH) --index-url https://download.pytorch.org/whl/cpu
endif
	$(BIN)/uv pip install --quiet --python $(BIN)/python torch==$(TORCH) -e '.[test,bench,lint]'
	touch $@
