# Each target sets up what it needs in a virtual environment of its own folder.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-all lint bench

demo: $(VENV)/demo
	$(BIN)/python -m qjax.demo

test: $(VENV)/test
	$(BIN)/pytest -q -n auto -m "not slow"

test-all: $(VENV)/test
	$(BIN)/pytest -q -n auto -m slow

lint: $(VENV)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy qjax
	$(BIN)/lint-imports

bench: $(VENV)/test
	$(BIN)/python -m benchmarks.cpu --chart docs/speed.png

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q "pip>=25.1"

$(VENV)/demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[demo]"
	touch $@

$(VENV)/test $(VENV)/lint: $(VENV)/%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[demo,onnx,tflite]" --group $*
	touch $@
