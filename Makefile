PYTHON ?= python3
BIN := .venv/bin
PINNED := --quiet --constraint constraints.txt
# A file stays in one process, since its tests may share a server. conftest.py puts the slowest files first.
# A third process keeps two cores busy while another waits for a server.
SIDE_BY_SIDE := --numprocesses=3 --dist=loadfile --no-loadscope-reorder

# Without bytecode, each process that a test starts would compile regraft again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-llama bytecode demo test test-quick test-gpu test-kills test-services test-installed lint reference site simulate

install: .venv/.installed

# uv is several times faster, but reads none of pip's settings. So it is optional, and pip chooses the build of torch.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
ifdef WITH_UV
	$(BIN)/python -m pip install $(PINNED) --no-deps --no-compile torch uv
	$(BIN)/uv pip install $(PINNED) --python $(BIN)/python --editable '.[dev]'
else
	$(BIN)/python -m pip install $(PINNED) --editable '.[dev]'
endif
	touch $@

# The tests that need llama.cpp are skipped without it.
install-llama: install
	test -d .venv/llama.cpp || micromamba create --quiet --yes --prefix $(CURDIR)/.venv/llama.cpp --channel conda-forge 'llama.cpp=*=cpu*'

# uv compiles none, and the tests' processes would each compile the same libraries at the same time.
bytecode: install
	$(BIN)/pytest --collect-only -qq >/dev/null || true  # 'make test' reports what fails

demo: install
	$(BIN)/regraft run configs/demo.yaml

test: install
	$(BIN)/pytest $(SIDE_BY_SIDE)

test-quick: install
	$(BIN)/pytest $(SIDE_BY_SIDE) --quick -rfE

# A GPU machine may have no network, so this takes the packages that are there.
test-gpu:
	REGRAFT_TEST_GPU=1 $(or $(wildcard $(BIN)/python),$(PYTHON)) -m pytest tests/test_gpu.py -m gpu

test-kills: install
	REGRAFT_TEST_KILLS=100 $(BIN)/pytest tests/flows/test_kills.py --capture=no

test-services: install
	$(BIN)/pytest -m services

reference: install
	$(BIN)/python docs/write_reference.py
	REGRAFT_WRITE_DOCS=1 $(BIN)/pytest --quiet tests/models/test_families.py

site: install
	$(BIN)/mkdocs build

# It downloads a pretrained model, and installs regraft twice.
test-installed: install
	$(BIN)/pytest -m installed --durations=0

simulate: install
	$(BIN)/python benchmarks/gate.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
