# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
# Compiling only the modules that get imported halves the time to install, provided that they are kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-windows test-arm test-oldest lint bench

demo: .venv-demo/installed
	.venv-demo/bin/patchfold demo

test: .venv/installed
	.venv/bin/pytest -n auto --maxprocesses 8 --dist worksteal

test-long:
	PATCHFOLD_TEST_SCALE=3 $(MAKE) test

# What the other platforms run. docs/platforms.md describes them.
CONTRACT = tests/operators/columns/test_contract.py tests/operators/columns/test_cases.py tests/operators/columns/test_numerics.py tests/devices/test_float_mode.py
RUNTIME = tests/devices/test_cache.py tests/devices/test_cpu_runtime.py
PYTEST = -m pytest -rfE -n auto --maxprocesses 8 --dist worksteal
FUZZ = tests/fuzz.py --members 5 --cases

test-windows: .venv-windows/installed
	.venv-windows/python $(PYTEST) $(CONTRACT) $(RUNTIME)
	.venv-windows/python $(FUZZ) 500

# Emulated, LLVM compiles several times as slowly, so there are fewer random cases.
test-arm: .venv-arm/installed
	PATCHFOLD_TEST_SCALE=0.25 .venv-arm/python $(PYTEST) $(CONTRACT)
	.venv-arm/python $(FUZZ) 100

# With CI set, a backend that does not load fails instead of being skipped. NVRTC is CUDA 12's here.
test-oldest: .venv-oldest/installed
	CI=true .venv-oldest/bin/python $(PYTEST) $(CONTRACT) $(RUNTIME) tests/frameworks/test_dask.py
	.venv-oldest/bin/python $(PYTEST) tests/operators/columns/test_gpu_schedules.py tests/cli/test_cli.py -k "nvrtc or demo or depth or say_why"
	.venv-oldest/bin/python $(FUZZ) 500

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src

bench: .venv/installed
	.venv/bin/patchfold bench

.venv-demo/installed: EXTRA = cli
.venv/installed: EXTRA = dev

.venv-windows/installed .venv-arm/installed .venv-oldest/installed: .venv-%/installed: \
		tests/platforms/%.sh pyproject.toml | .venv-tools/installed
	rm -rf $(@D)
	$< $(@D)
	touch $@

# uv picks wheels for other platforms and the lowest versions; rattler unpacks conda's packages.
.venv-tools/installed:
	tests/platforms/debian.sh python3-venv
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "uv>=0.8" "py-rattler>=0.15"
	touch $@

%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --no-compile --editable ".[$(EXTRA)]"
	touch $@
