VERSION = $(file < .python-version)
PYTHON ?= python$(VERSION)
BIN = .venv/bin
# Many tests wait on servers, so two workers would leave a quarter of two cores idle.
PYTEST = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 3

.PHONY: demo test test-unit lint docs

demo: .venv/installed
	$(BIN)/fundusd demo

test: .venv/installed
	@# Unlike worksteal, loadgroup keeps the installer tests in order on one worker.
	$(PYTEST) --dist loadgroup

test-unit: .venv/installed
	$(PYTEST) --dist worksteal tests/unit

docs: .venv/installed
	$(BIN)/python -m scripts.generate_reference

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/installed: pyproject.toml constraints.txt .python-version
	@$(PYTHON) -V | grep -qF 'Python $(VERSION).' || { echo 'fundusd needs Python $(VERSION): make PYTHON=/path/to/it' >&2; exit 1; }
	test -x $(BIN)/python$(VERSION) -a -x $(BIN)/pip || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# pip compiles on one core only. As pip does, ignore files that do not compile under this Python.
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x /tests/ .venv/lib daemon fundusd monai_bundle storage training || true
	touch $@
