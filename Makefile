# Every target does its own set-up, inside this folder: Python packages in .venv, a server in .tools.
# PYTHON= picks the interpreter for a new environment, and ARGS= is passed on to the command.

PYTHON ?= python3
VENV ?= .venv
# Many tests wait on leases and processes, so there are more test processes than cores.
JOBS ?= $(shell echo $$((2 * $$(getconf _NPROCESSORS_ONLN))))

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST = $(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses 8 --dist worksteal
# Many tests start a new interpreter, which would otherwise compile every import again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(abspath $(BIN)):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test test-long lint docs bench chaos test-install test-matrix dev server

demo: $(VENV)/.base server
	@$(BIN)/soloq demo $(ARGS)

test: dev server
	$(PYTEST) -m 'not long' $(ARGS)

test-long: dev server
	$(PYTEST) -m long $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@sh scripts/install-luacheck.sh
	$(BIN)/python scripts/lint_lua.py

docs: dev
	$(BIN)/python scripts/build_docs.py

bench: dev server $(BIN)/uv
	$(BIN)/python -m benchmarks $(ARGS)

chaos: dev server
	$(BIN)/python -m tests.chaos $(ARGS)

test-install: $(BIN)/python server
	sh scripts/test-install.sh $(BIN)/python

test-matrix:
	sh scripts/test-matrix.sh $(ARGS)

dev: $(VENV)/.dev

server:
	@sh scripts/install-server.sh

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"soloq needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(BIN)/uv: | $(BIN)/python
	$(INSTALL) uv

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	@touch $@ $(VENV)/.base
