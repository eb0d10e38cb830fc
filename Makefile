PYTHON ?= python3
ENVIRONMENT ?= .venv
BIN := $(ENVIRONMENT)/bin

.PHONY: demo test test-jax lint docs bench bytecode

demo: $(ENVIRONMENT)/has-examples
	$(BIN)/python examples/kmeans.py

test: $(ENVIRONMENT)/has-dev bytecode
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

# What depends on the version of JAX.
test-jax: $(ENVIRONMENT)/has-dev bytecode
	$(BIN)/python -m pip list --format=freeze | grep '^jax'
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile tests/jax_backend tests/compile/stablehlo \
		tests/transforms/test_against_jax.py tests/examples/test_jax_text.py

lint: $(ENVIRONMENT)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as HTML, with the API reference from the docstrings.
docs: $(ENVIRONMENT)/has-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

bench: $(ENVIRONMENT)/has-benchmarks bytecode
	$(BIN)/python -m benchmarks $(ARGS)

# As pip makes for any other package. Without it, each new process may parse minirt anew.
bytecode: | $(BIN)/python
	$(BIN)/python -m compileall -q minirt

$(BIN)/python:
	$(PYTHON) -m venv $(ENVIRONMENT)

# One marker for each extra, so that a target installs only what it needs.
$(ENVIRONMENT)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
