PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
VENV ?= .venv
BIN := $(VENV)/bin
# Much of a test's time is waiting. A folder's tests share their servers, so they stay together.
PARALLEL ?= --numprocesses 2 --dist loadgroup

# vLLM has pins of its own, torch among them, so ours apply only without it.
ifeq ($(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU'),0)
EXTRA := local
PINS := --constraint constraints.txt
else
EXTRA := gpu
endif

.PHONY: demo install test test-all lint format docs clean

demo: install
	$(BIN)/modelyard run $(MODEL)

install: $(VENV)/.$(EXTRA)

test: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL) -m "not slow and not cluster"

# The slow tier alone: the Hub's models, real vLLM on the CPU, SeaweedFS, and installing into new environments.
.PHONY: test-slow
test-slow: $(VENV)/.dev
	infra/install-test-vllm.sh $(VENV)-vllm
	MODELYARD_TEST_VLLM=$(VENV)-vllm/bin/python $(BIN)/pytest $(PARALLEL) -m "slow and not cluster and not alone"
	$(BIN)/pytest -m alone

# The cluster tier alone: Kubernetes and Docker in private namespaces. Without root it skips; see docs/how-to/testing.md.
.PHONY: test-cluster
test-cluster: $(VENV)/.dev
	if $(BIN)/python -m tests.support.cluster --can-run-containers; then infra/install-test-vllm.sh $(VENV)-vllm; fi
	MODELYARD_TEST_VLLM=$(VENV)-vllm/bin/python $(BIN)/python -m tests.support.cluster -m cluster tests/cluster

test-all: test test-slow test-cluster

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

clean:
	rm -rf $(VENV) $(VENV)-vllm

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Modelyard needs Python 3.11 or later; try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }
	$(BIN)/python -m pip install --quiet --upgrade pip

$(VENV)/.local $(VENV)/.gpu $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing modelyard[$*] into $(VENV); the first time takes a few minutes"
	$(BIN)/python -m pip install --quiet $(PINS) --editable ".[$*]"
	@touch $@
