# Each target sets up .venv first, with $(PYTHON), which must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint docs bench gpu-check

demo: .venv/requirements.txt
	examples/demo.sh

test: lint
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# DATA is a folder with the public files that docs/performance.md names.
bench: .venv/requirements-dev.txt
	$(BIN)/python -m benchmarks.against_trl $(or $(DATA),$(error Set DATA=FOLDER; see docs/performance.md))

gpu-check: .venv/requirements.txt
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.gpu_check

# Rewrites the option reference, which a test keeps true.
docs: .venv/requirements.txt
	$(BIN)/python docs/write_options.py

.venv/requirements%: requirements% requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement $<
	cp $< $@
