# Each target sets up what it needs. Only Python 3.11 or later and make must be installed.
PYTHON ?= python3
UV := .cache/uv/bin/uv
RUN := $(UV) run --python $(PYTHON) --locked --all-extras
BENCHMARKS ?= features routing batching capacity engines events observability config sharing replicas remote gateway rollouts pairs labels fleet
PYTEST_FLAGS ?= -q -n 3 --dist loadfile --no-loadscope-reorder

export PATH := $(CURDIR)/.cache/uv/bin:$(PATH)
export UV_PYTHON_DOWNLOADS := never
export DO_NOT_TRACK := 1
# Tests start many interpreters, and each starts several times faster from cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-core test-lowest lint bench soak

demo: $(UV)
	@$(UV) run --quiet --python $(PYTHON) --locked --no-default-groups --group demo \
		python examples/demo.py

test: $(UV)
	$(RUN) pytest $(PYTEST_FLAGS)

# The core alone, with no extra installed: `make test-core PYTHON=python3.14`.
test-core: $(UV)
	UV_PROJECT_ENVIRONMENT=.cache/envs/core $(UV) run --python $(PYTHON) --locked --exact \
		--no-default-groups --group core-test pytest --core $(PYTEST_FLAGS)

# The same, on the oldest versions of the core's dependencies that pyproject.toml allows. It leaves
# out the slowest tests of signals and processes, which the other two targets run.
test-lowest: $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) .cache/envs/lowest
	$(UV) pip install --quiet --python .cache/envs/lowest --resolution lowest-direct \
		--editable . --group core-test
	.cache/envs/lowest/bin/pytest --core $(PYTEST_FLAGS) --ignore tests/hosts/test_interrupts.py \
		--ignore tests/compat/test_two_releases.py --ignore tests/rollouts/test_processes.py

lint: $(UV)
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports

bench: $(UV)
	set -e; for name in $(BENCHMARKS); do $(RUN) python -m benchmarks.$$name; done

soak: $(UV)
	INFERROUTE_SOAK_SECONDS=600 $(RUN) pytest -q -s --timeout 900 tests/soak

$(UV):
	$(PYTHON) -m venv .cache/uv
	.cache/uv/bin/python -m pip install --quiet "uv>=0.9"
