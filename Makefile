PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-gpu test-kills test-services lint reference simulate

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/regraft run configs/demo.yaml

test: install
	$(BIN)/pytest

test-gpu: install
	REGRAFT_TEST_GPU=1 $(BIN)/pytest tests/test_gpu.py -m gpu

test-kills: install
	REGRAFT_TEST_KILLS=100 $(BIN)/pytest tests/test_kills.py --capture=no

test-services: install
	$(BIN)/pytest -m services

reference: install
	$(BIN)/python docs/write_reference.py

simulate: install
	$(BIN)/python benchmarks/gate.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
