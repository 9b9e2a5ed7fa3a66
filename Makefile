DATA ?= simulated
BUDGET ?= quick
OUT ?= runs
SEEDS ?= 0
PANN ?=
DATASET ?= simulated
ANSWERS ?= answers
PORT ?= 8866
SCHEDULER ?= local
WORKERS ?= 2
MEASURE ?= peers
INITIAL_RUN ?=
NOTEBOOKS ?= $(wildcard notebooks/*.py notebooks/*/*.py)
PYTHON ?=
VENV ?= .venv

BIN := $(VENV)/bin
# Test workers run side by side, so each gets one thread. Three keep two cores busy while a test waits.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
# glibc otherwise hands every large tensor back to the system, and training spends its time on page faults.
export MALLOC_MMAP_MAX_ := 0
export MALLOC_TRIM_THRESHOLD_ := 1000000000

.PHONY: reproduce test check lint all-tests fast-tests listen sweeps bench weights notebooks constraints install

reproduce: install
	@$(BIN)/python scripts/reproduce.py "$(DATA)" "$(BUDGET)" "$(OUT)" "$(SEEDS)" "$(PANN)"

# Each runs mypy, which uses one core, beside the tests.
test: install
	@$(MAKE) --no-print-directory --jobs 2 --assume-old install lint all-tests

check: install
	@$(MAKE) --no-print-directory --jobs 2 --assume-old install lint fast-tests

all-tests: install
	$(PYTEST) --nbval --nbval-current-env --numprocesses 3 --dist loadscope --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

fast-tests: install
	$(PYTEST) --quiet -m "not slow" tests

listen: install
	@$(BIN)/python scripts/listen.py "$(DATASET)" "$(ANSWERS)" "$(PORT)"

sweeps: install
	mkdir -p "$(OUT)/report"
	$(BIN)/papermill notebooks/batch/sweep.ipynb "$(OUT)/report/sweep.ipynb" --no-progress-bar --stderr-file /dev/stderr \
		-r grid splits -r output_dir "$(OUT)/studies/splits" -r scheduler "$(SCHEDULER)" -p workers $(WORKERS)

bench: install
	$(if $(filter peers,$(MEASURE)),$(BIN)/python -m pip install --quiet --editable ".[bench]")
	$(if $(filter vak,$(MEASURE)),$(BIN)/python -m pip install --quiet --editable ".[vak]")
	mkdir -p "$(OUT)/report"
	$(BIN)/papermill notebooks/batch/benchmarks.ipynb "$(OUT)/report/benchmarks.ipynb" --no-progress-bar \
		--stdout-file /dev/stdout -r measure "$(MEASURE)" -r initial_run "$(INITIAL_RUN)" -r output_dir "$(OUT)/speed"

weights: install
	$(BIN)/python scripts/weights.py "$(OUT)/shipped"

notebooks: install
	$(BIN)/python scripts/refresh.py $(NOTEBOOKS)

# The extra `bench` is left out, as TensorFlow would hold h5py at an older release.
constraints: install
	$(BIN)/python -m pip install --quiet --upgrade uv
	$(BIN)/uv pip compile pyproject.toml --extra notebooks --extra test --universal --upgrade --quiet \
		--python-version $(shell cat .python-version) --no-annotate --custom-compile-command "make constraints" \
		--output-file constraints.txt

install:
	@sh scripts/install.sh "$(VENV)" "$(PYTHON)"
