# Each target builds .venv from the pinned versions if it has to.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint docs pictures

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

# The manual as a site, in build/site/index.html. Any warning is an error.
docs: .venv/ready
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs build/site

pictures: .venv/ready
	REMAKE_PICTURES=1 $(BIN)/pytest tests/test_docs.py -k "examples_run and howto"

# neuraloperator comes without its experiment trackers, which the example does not use.
.venv/ready: pyproject.toml requirements/pinned.txt requirements/fno.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements/pinned.txt --editable ".[all]"
	$(BIN)/pip install --quiet --no-deps --requirement requirements/fno.txt
	touch $@
