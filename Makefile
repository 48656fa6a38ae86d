MODEL ?= rn50
ARGS ?=
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ONNX_AMP_PADDLE_PYTHON ?= $(abspath .venv-paddle/bin/python)

# Ordinary TensorRT needs a GPU even to build; TensorRT-RTX does not, but has wheels for x86-64 Linux only.
ifneq ($(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),)
EXTRAS ?= export,tensorrt
else ifeq ($(shell uname -sm),Linux x86_64)
EXTRAS ?= export,rtx
else
EXTRAS ?= export
endif

ENV := $(VENV)/.installed
DEV_ENV := $(VENV)/.installed-dev
PADDLE_ENV := .venv-paddle/.installed
ifeq ($(shell uname -sm),Linux x86_64)
OLDEST_ORT := .venv-onnxruntime/.installed
endif
OLDEST_VENV ?= .venv-oldest
MODEL_ENV := $(ENV) $(if $(shell grep -ls paddle "models/$(MODEL).toml" $(filter %.toml,$(MODEL))),$(PADDLE_ENV))

# A -m in ARGS replaces the "-m 'not gpu'" of pyproject.toml, so the GPU tests are left out by their folder too.
# With worksteal, a worker runs neighbouring tests, which share fixtures, and takes the other's when it has none left.
PYTEST_FLAGS := -n 2 --dist worksteal --deselect tests/gpu/

.PHONY: help convert deploy zoo test test-oldest test-gpu lint bench bench-engines clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-13s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

convert: $(MODEL_ENV) ## Export, convert, validate and build MODEL (a recipe's name, a .toml or a .onnx)
	@$(BIN)/onnx_amp run "$(MODEL)" --pipeline convert $(ARGS)

deploy: $(MODEL_ENV) ## The same, then audit, GPU gates and a Triton package
	@$(BIN)/onnx_amp run "$(MODEL)" --pipeline deploy $(ARGS)

zoo: $(ENV) $(PADDLE_ENV) ## Convert every recipe and print one table
	@$(BIN)/python -m benchmarks.zoo $(ARGS)

# Many tests start Python. Compiling first saves each a second where PYTHONDONTWRITEBYTECODE is set.
test: $(DEV_ENV) $(PADDLE_ENV) $(OLDEST_ORT) ## Run the tests that need no GPU; ARGS="-m 'not slow'" runs the quick ones
	$(BIN)/python -m compileall -q onnx_amp
	$(BIN)/pytest $(PYTEST_FLAGS) $(ARGS)

test-oldest: $(OLDEST_VENV)/.installed ## Run the quick tests with every dependency at its lower bound
	$(OLDEST_VENV)/bin/pytest $(PYTEST_FLAGS) -m 'not slow' $(ARGS)

test-gpu: $(DEV_ENV) .venv-optimum/.installed ## Run the GPU tests and print one table; fails where there is no GPU
	ONNX_AMP_OPTIMUM=$(abspath .venv-optimum/bin/optimum-cli) $(BIN)/pytest -m gpu tests/gpu $(ARGS)

lint: $(DEV_ENV) ## Run ruff, mypy and import-linter, and refuse a tracked file over 1 MB
	@large=$$(git ls-files -z | xargs -0 sh -c 'find "$$@" -type f -size +1000000c' sh 2>/dev/null); \
	test -z "$$large" || { printf 'Tracked files over 1 MB:\n%s\n' "$$large"; exit 1; }
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(ENV) .venv-autocast/.installed ## Measure onnx_amp beside its peers
	@$(BIN)/python -m benchmarks.peers --autocast-python .venv-autocast/bin/python $(ARGS)

bench-engines: $(ENV) .venv-optimum/.installed ## Set the engines under build/, and other exporters' models, beside all-FP16
	@$(BIN)/python -m benchmarks.engines --optimum .venv-optimum/bin/optimum-cli $(ARGS)

clean: ## Remove outputs and tool caches; the environments stay
	rm -rf build dist .pytest_cache .mypy_cache .ruff_cache .import_linter_cache

$(ENV): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$(EXTRAS)]"
	@touch $@

$(DEV_ENV): $(ENV)
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$(EXTRAS),dev]"
	$(BIN)/pip install --quiet --no-deps tritonclient  # only its protobuf schema is used
	@touch $@

$(OLDEST_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	sed -n '/^dependencies/,/^dev/p' $< | grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' | sed 's/>=/==/' > $(@D)/oldest.txt
	$(@D)/bin/pip install --quiet -c $(@D)/oldest.txt -e ".[$(EXTRAS),dev]"
	$(@D)/bin/pip install --quiet --no-deps tritonclient
	@touch $@

# These pin older releases of onnx or transformers, so each has an environment of its own.
$(PADDLE_ENV): onnx_amp/exporters/paddle-requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	@touch $@

.venv-autocast/.installed .venv-optimum/.installed: .venv-%/.installed: benchmarks/%-requirements.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -c constraints.txt -r $<
	@touch $@

# The oldest release that we support, whose CUDA provider has the fewest kernels. A test puts it first on its path.
.venv-onnxruntime/.installed: tests/planning/cuda_provider/requirements.txt | $(ENV)
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) -r $<
	@touch $@
