# Each target first sets up VENV, with PYTHON or else an installed Python 3.14 or later.
PYTHON ?=
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/with-base
	$(BIN)/peerfit simulate --peers 8 --out out/demo

test: $(VENV)/with-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal $(PYTEST_ARGS)

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

# DATA is a directory of the public sets. OPENMINED is a Python that has openmined.psi.
bench: $(VENV)/with-bench
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/trees.py
	$(BIN)/python benchmarks/trees.py products --rows 4000000 --no-rival
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/exchange.py
	$(BIN)/python benchmarks/matching.py $(if $(OPENMINED),--openmined "$(OPENMINED)")
	$(if $(DATA),$(BIN)/python benchmarks/convergence.py --data "$(DATA)" tvopt)

EXTRAS_test := [simulation,test]
EXTRAS_lint := [simulation,test,lint]
EXTRAS_bench := [simulation,bench]

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	@sh scripts/find-python $(BIN)/python >/dev/null || { echo "Delete $(VENV) and retry." >&2; exit 1; }
	@test -e $(BIN)/pip3 || $(BIN)/python -m ensurepip >/dev/null  # uv's environments have no pip.
	$(BIN)/python -m pip install --quiet --prefer-binary --editable '.$(EXTRAS_$*)'
	@touch $@

$(BIN)/python:
	python=$$(sh scripts/find-python $(PYTHON)) && "$$python" -m venv $(VENV)
