PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install -q

# Container images often set this. Each process that a test starts would then compile seawall again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint lowest docs bench chaos soak mutants wheel servers clean

demo: $(VENV)/.base
	$(BIN)/seawall demo $(SCENE)

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 6 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lowest: $(VENV)/.dev
	$(BIN)/python .ci/test-lowest

# Rewrites the tables of settings and metrics in docs/ from their declarations.
docs: $(VENV)/.dev
	$(BIN)/python -m tests.support.doc_tables $(PAGES)
	$(BIN)/python -m tests.telemetry.test_metrics_page

# `make bench ONLY=policies` runs one file of benchmarks/.
bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ONLY)

chaos: $(VENV)/.dev
	$(BIN)/pytest -m chaos -s --timeout 1800

soak: $(VENV)/.dev
	$(BIN)/python -m soak --store postgres $(ARGS)
	$(BIN)/python -m soak --store sqlite $(ARGS)

mutants: $(VENV)/.dev
	$(BIN)/python -m mutants $(ARGS)

wheel: $(VENV)/.dev
	.ci/check-wheel $(BIN)/python

# PostgreSQL, PgBouncer and Redis, for the tests and benchmarks to start by themselves.
servers:
	$(PYTHON) -m tests.support.install_servers

clean:
	rm -rf $(VENV) .servers build dist .*_cache .hypothesis

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	touch $@

$(VENV)/.bench: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[dev,bench]'
	touch $@
