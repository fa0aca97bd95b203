PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?= env=CartPole-v1

.PHONY: run test test-learning test-cuda

run: $(VENV)/core.installed
	$(BIN)/python train.py $(ARGS)

test: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

test-learning: $(VENV)/dev.installed
	$(BIN)/pytest -m learning -n auto -rP

test-cuda: $(VENV)/dev.installed
	$(BIN)/pytest -m cuda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(VENV)/dev.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	touch $@
