PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt
IN_PARALLEL = --numprocesses 2 --dist loadfile

.PHONY: run test test-all lint install

run: .venv/installed
	$(BIN)/fp8gate run $(ARGS)

test: .venv/installed-dev
	$(BIN)/python -m pytest $(IN_PARALLEL) -m "not slow" $(ARGS)

test-all: .venv/installed-dev
	$(BIN)/python -m pytest $(IN_PARALLEL) $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/installed
