# Each target builds .venv from the pinned versions if it has to.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint

demo: .venv/ready
	$(BIN)/pdeguard demo

test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 -m slow

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# neuraloperator comes without its experiment trackers, which the example does not use.
.venv/ready: pyproject.toml requirements/pinned.txt requirements/fno.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements/pinned.txt --editable ".[all]"
	$(BIN)/pip install --quiet --no-deps --requirement requirements/fno.txt
	touch $@
