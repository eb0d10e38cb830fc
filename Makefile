PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs bench bytecode

demo: .venv/has-examples
	$(BIN)/python examples/kmeans.py

test: .venv/has-dev bytecode
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as HTML, with the API reference from the docstrings.
docs: .venv/has-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

bench: .venv/has-benchmarks bytecode
	$(BIN)/python -m benchmarks $(ARGS)

# As pip makes for any other package. Without it, each new process may parse minirt anew.
bytecode: | $(BIN)/python
	$(BIN)/python -m compileall -q minirt

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One marker for each extra, so that a target installs only what it needs.
.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
