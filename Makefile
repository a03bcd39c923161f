# Each target sets up .venv first, with $(PYTHON), which must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint docs bench families gpu-check gpu-wheels interop interop-engines interop-ollama interop-transformers package-check readme-check slurm-check test-oldest test-newest

demo: .venv/requirements.txt
	examples/demo.sh

test: lint
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# These two take the last commit, not the working tree.
package-check: .venv/requirements-dev.txt
	$(BIN)/pytest -q tests/product/test_installs.py

readme-check: .venv/requirements-dev.txt
	$(BIN)/pytest -qs tests/product/test_readme.py

# It starts a Slurm of its own, in namespaces, so it needs root.
slurm-check: .venv/requirements-dev.txt
	$(BIN)/pytest -v tests/product/test_slurm.py

# The tests again, with each dependency at the oldest version that pyproject.toml allows, or at the newest.
test-oldest test-newest: test-%: .venv-%/ready
	.venv-$*/bin/pytest -q --numprocesses 2 --dist loadfile

.venv-oldest/ready: RESOLUTION := lowest-direct
.venv-newest/ready: RESOLUTION := highest
.venv-oldest/ready .venv-newest/ready: pyproject.toml requirements-dev.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --compile-bytecode --upgrade --resolution $(RESOLUTION) \
		--all-extras --requirements pyproject.toml $$(grep -E '^(pytest|hypothesis|pexpect)' requirements-dev.txt)
	$(@D)/bin/uv pip install --quiet --python $(@D) --no-deps $$(grep -o '^trl[^ ]*' requirements-dev.txt)
	touch $@

# DATA is a folder with the public files that docs/performance.md names.
bench: .venv/requirements-dev.txt
	$(BIN)/python -m benchmarks.against_trl $(or $(DATA),$(error Set DATA=FOLDER; see docs/performance.md))
	$(BIN)/python -m benchmarks.preferences $(DATA)
	$(BIN)/python -m benchmarks.images $(DATA)
	$(BIN)/python -m benchmarks.sampler $(DATA)
	$(BIN)/python -m benchmarks.grpo $(DATA)

# Every causal language model in transformers, tiny. It goes on from outputs/families.json; delete that to start again.
families: .venv/requirements.txt
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.families $(FAMILIES)

# PARTS picks some of it. With WHEELS, a folder that `make gpu-wheels` filled, it takes $(PYTHON) and installs nothing.
gpu-check: $(if $(WHEELS),,.venv/requirements.txt)
	HF_HUB_OFFLINE=1 $(if $(WHEELS),PYTHONPATH=$(WHEELS):$$PYTHONPATH $(PYTHON),$(BIN)/python) -m benchmarks.gpu_check $(PARTS)

# What a host with torch and transformers may lack. All of it is pure Python, so any machine can fetch it.
gpu-wheels:
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --upgrade --target $(or $(WHEELS),$(error Set WHEELS=FOLDER)) \
		$$(grep -oE '^(filelock|liger-kernel|peft)==[^;]*' requirements.txt)

# Other programs load the drafts' exports. They need an environment of their own, and a C++ compiler.
interop: .venv-interop/ready interop-engines interop-ollama interop-transformers
	.venv-interop/bin/pytest -q tests/interop/test_peers.py

# vLLM and SGLang serve the exports on the CPU, each from an environment of its own.
interop-engines: .venv/requirements-dev.txt .venv-vllm/ready .venv-sglang/ready
	$(BIN)/pytest -q tests/interop/test_engines.py

.venv-vllm/ready .venv-sglang/ready: .venv-%/ready: tests/interop/install_engine.sh
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	tests/interop/install_engine.sh $* $(@D)
	touch $@

# Ollama imports exports by their Modelfile, on the CPU. It comes from conda-forge, so this needs micromamba.
interop-ollama: .venv/requirements-dev.txt .venv-ollama/ready
	$(BIN)/pytest -q tests/interop/test_ollama.py

.venv-ollama/ready:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge 'ollama=0.24.0=cpu*'
	touch $@

# transformers 4.57 reads the models' exports. It lies in a folder that only the reading process imports from.
interop-transformers: .venv/requirements-dev.txt .venv-transformers-4/ready
	$(BIN)/pytest -q tests/interop/test_transformers_4.py

.venv-transformers-4/ready: .venv/requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) \
		transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
	touch $@

.venv-interop/ready: requirements.txt $(wildcard tests/interop/*.txt) tests/interop/build_llama_cpp.sh
	test -x .venv-interop/bin/python || $(PYTHON) -m venv .venv-interop
	.venv-interop/bin/python -m pip install --quiet --requirement tests/interop/requirements.txt
	.venv-interop/bin/python -m pip install --quiet --no-deps --requirement tests/interop/peers.txt
	tests/interop/build_llama_cpp.sh .venv-interop
	touch $@

# Rewrites the option reference, which a test keeps true.
docs: .venv/requirements.txt
	$(BIN)/python docs/write_options.py

.venv/requirements%: requirements% requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement $<
	cp $< $@
