# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
# Compiling only the modules that get imported halves the time to install, provided that they are kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long lint bench

demo: .venv-demo/installed
	.venv-demo/bin/patchfold demo

test: .venv/installed
	.venv/bin/pytest -n auto --maxprocesses 8 --dist worksteal

test-long:
	PATCHFOLD_TEST_SCALE=3 $(MAKE) test

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src

bench: .venv/installed
	.venv/bin/patchfold bench

.venv-demo/installed: EXTRA = cli
.venv/installed: EXTRA = dev

%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --no-compile --editable ".[$(EXTRA)]"
	touch $@
