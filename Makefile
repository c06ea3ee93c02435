PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick-test

demo: .venv/ready
	$(BIN)/dspy-hbbops run programs/trip_origin.py

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

quick-test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m "not slow and not model and not browser"

# pip installs torch, so that pip's own settings can choose a CPU build. uv installs the rest much faster.
.venv/ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.txt uv torch
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --requirement requirements.txt --editable .
	touch $@
