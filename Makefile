PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
VENV ?= .venv
BIN := $(VENV)/bin
# Without cached bytecode, each of the many processes that the tests start compiles what it imports.
unexport PYTHONDONTWRITEBYTECODE
# tests/conftest.py forms the groups and puts them in order.
PARALLEL ?= --numprocesses 2 --dist loadgroup --no-loadscope-reorder

# vLLM has pins of its own, torch among them, so ours apply only without it.
ifeq ($(shell case "$${CUDA_VISIBLE_DEVICES-all}" in (""|-1) ;; (*) nvidia-smi -L 2>/dev/null | grep '^GPU' ;; esac),)
EXTRA := local
PINS := --constraint constraints.txt
else
EXTRA := gpu
endif

.PHONY: demo install test test-all lint format docs vllm-facts clean

demo: install
	$(BIN)/modelyard run $(MODEL)

install: $(VENV)/.$(EXTRA)

test: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL) -m "not slow and not cluster and not gpu"

# The slow tier: whole stacks, the Hub's models, real vLLM on the CPU, SeaweedFS, and installs into new environments.
# `test-local` runs the fast tier in the same session, where its short tests keep both workers busy to the end.
.PHONY: test-slow test-local
test-slow: TIERS := slow and not cluster and not gpu
test-local: TIERS := not cluster and not gpu
test-slow test-local: $(VENV)/.dev
	infra/install-test-vllm.sh $(VENV)-vllm
	MODELYARD_TEST_VLLM=$(VENV)-vllm/bin/python $(BIN)/pytest $(PARALLEL) -m "$(TIERS) and not alone"
	$(BIN)/pytest -m alone

# The cluster tier alone: Kubernetes and Docker in private namespaces. Without root it skips; see docs/how-to/testing.md.
.PHONY: test-cluster
test-cluster: $(VENV)/.dev
	if $(BIN)/python -m tests.support.cluster --can-run-containers; then infra/install-test-vllm.sh $(VENV)-vllm; fi
	MODELYARD_TEST_VLLM=$(VENV)-vllm/bin/python $(BIN)/python -m tests.support.cluster tests/cluster

# The cluster tier without the images and the real node.
.PHONY: test-cluster-short
test-cluster-short: $(VENV)/.dev
	$(BIN)/python -m tests.support.cluster --short $(PARALLEL) tests/cluster

# One test at a time, because one of them measures the GPU's memory. Without an NVIDIA GPU they skip.
.PHONY: test-gpu
test-gpu: $(VENV)/.dev
	$(BIN)/pytest --session-timeout 420 --timeout 180 tests/gpu

test-all: test-gpu test-local test-cluster

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/.dev
	$(BIN)/python -m tests.support.settings_page > docs/reference/settings.md
	$(BIN)/python -m tests.support.buckets_page > docs/reference/buckets.md
	$(BIN)/python -m tests.support.chart_files
	$(BIN)/python -m tests.support.asyncapi > docs/reference/asyncapi.json
	$(BIN)/python -m tests.support.results_module > results.new && mv results.new shared/modelyard/results.py

# After a change of vLLM's pin in pyproject.toml. It downloads that release's wheel, and reads the source in it.
vllm-facts: $(VENV)/.dev
	$(BIN)/python -m tests.support.vllm_facts

clean:
	rm -rf $(VENV) $(VENV)-vllm $(VENV)-python

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Modelyard needs Python 3.11 or later; try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }
	$(BIN)/python -m pip install --quiet --upgrade pip

# A driver or a GPU that is too old for vLLM is named before gigabytes are downloaded.
.PHONY: check-gpu
$(VENV)/.gpu: | check-gpu
check-gpu: | $(BIN)/python
	@$(BIN)/python -I shared/modelyard/system/nvidia.py

$(VENV)/.local $(VENV)/.gpu $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing modelyard[$*] into $(VENV); the first time takes a few minutes"
	$(BIN)/python -m pip install $(PINS) --editable ".[$*]"
	@touch $@
