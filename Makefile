PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# GSM8K's train.jsonl, or its hub id.
GSM8K ?= $(firstword $(wildcard ../shared/data/gsm8k/train.jsonl) openai/gsm8k)
FLOOR := .venv/transformers-floor

.PHONY: install demo test test-full test-floor test-gpu lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt constraints.txt tests/engines.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]' --requirement tests/engines.txt
	$(BIN)/python -m pip install --no-deps vllm==0.36.0 sglang==1.0.1
	touch $@

demo: install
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
		tests/test_models.py tests/test_engine.py tests/test_media_models.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: install
	$(BIN)/python benchmarks/compare.py --gsm8k $(GSM8K) $(WORKLOADS)
