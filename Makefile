PYTHON ?= python3
BIN := .venv/bin
# One environment with two levels, each marked by a file: what training needs, and that plus the development tools.
CAN_TRAIN := .venv/.can-train
INSTALLED := .venv/.installed
# GSM8K's train.jsonl, or its hub id.
GSM8K ?= $(firstword $(wildcard ../shared/data/gsm8k/train.jsonl) openai/gsm8k)
# Preference pairs as JSONL, for the offline trainers.
PAIRS ?= $(wildcard ../shared/data/pref_pandalm/pairs.jsonl)
TRL_PPO := .venv/trl-ppo
FLOOR := .venv/transformers-floor
ENGINES := vllm==0.36.0 sglang==1.0.1
# For test-py312: the interpreter, the environment's folder, and which tests.
PYTHON312 ?= python3.12
VENV312 ?= .venv312
TESTS ?= tests

.PHONY: install demo test test-full test-floor test-py312 test-install test-gpu lint docs live bench bench-gpu

install: $(INSTALLED)

$(CAN_TRAIN): pyproject.toml requirements.txt constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable .
	touch $@

$(INSTALLED): pyproject.toml requirements.txt constraints.txt tests/engines.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]' --requirement tests/engines.txt
	$(BIN)/python -m pip install --no-deps $(ENGINES)
	touch $(CAN_TRAIN) $@

demo: $(CAN_TRAIN)
	$(BIN)/python examples/demo/demo.py

test: install
	$(BIN)/python -m pytest -q -n 2

test-full: test-floor
	$(BIN)/python -m pytest -q -n 2 -m ''

# In the active environment, which has the extras `dev` and one of `vllm` and `sglang`.
test-gpu:
	TEST_ON_GPU=1 $(PYTHON) -m pytest -q -m '' tests/test_external_engines.py

# The comparisons with stock transformers again, on the oldest release that is supported.
test-floor: install
	test -d $(FLOOR) || $(BIN)/python -m pip install --target $(FLOOR) transformers==5.17.0
	PYTHONPATH=$(FLOOR) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -q -p xdist.plugin -n 2 \
		tests/test_models.py tests/test_engine.py tests/test_media_models.py tests/test_fast_paths.py tests/test_kernels.py

# On Python 3.12, with the oldest torch that is supported.
test-py312: $(VENV312)/.installed
	$(VENV312)/bin/python -m pytest -q -n 2 $(TESTS)

$(VENV312)/.installed: pyproject.toml requirements.txt tests/oldest.txt tests/engines.txt | $(INSTALLED)
	$(BIN)/uv venv --allow-existing --python $(PYTHON312) $(VENV312)
	$(BIN)/uv pip install --python $(VENV312) --constraint tests/oldest.txt --editable '.[dev]' --requirement tests/engines.txt
	$(BIN)/uv pip install --python $(VENV312) --no-deps $(ENGINES)
	touch $@

# The last commit, from a wheel and from a git URL, by pip and by uv, in fresh environments.
test-install: install
	$(BIN)/python -m pytest -q -m '' tests/test_install.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# From nothing each time, since the configuration reference changes when no page does.
docs: install
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

live: install
	$(BIN)/sphinx-autobuild --fresh-env --watch lightrft_like/config --watch examples docs build/docs

bench: install
	test -d $(TRL_PPO) || $(BIN)/python -m pip install --no-deps --target $(TRL_PPO) trl==1.12.0
	$(BIN)/python benchmarks/compare.py --gsm8k $(GSM8K) --ppo-trl $(TRL_PPO) $(PAIRS:%=--pairs %) $(WORKLOADS)

# In the active environment.
bench-gpu:
	$(PYTHON) benchmarks/gpu.py
