# Each target sets up .venv first, with $(PYTHON), which must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint docs

demo: .venv/requirements.txt
	examples/demo.sh

test: lint
	$(BIN)/pytest -q

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites the option reference, which a test keeps true.
docs: .venv/requirements.txt
	$(BIN)/python docs/write_options.py

.venv/requirements%: requirements% requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement $<
	cp $< $@
