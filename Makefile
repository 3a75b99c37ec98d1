PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The inference server that the tests start has pins of its own.
SERVER_VENV ?= .venv-mlserver

.PHONY: demo lint test

demo: $(VENV)/base
	$(BIN)/brinkline demo --out out/demo --overwrite

test: lint $(SERVER_VENV)/installed
	MLSERVER=$(abspath $(SERVER_VENV))/bin/mlserver $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[dev]"
	touch $@

$(SERVER_VENV)/installed: tests/mlserver/requirements.txt
	$(PYTHON) -m venv $(SERVER_VENV)
	$(SERVER_VENV)/bin/pip install --quiet --no-compile --requirement $<
	touch $@
