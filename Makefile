# Each target does all the set-up that it needs, in .venv.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export INTEL_EXT_DEVELOP := 1

CXX_FILES = $(shell find benchmarks csrc examples tests -name '*.cpp' -o -name '*.cu' -o -name '*.h')

.PHONY: build demo test check-full check-arm test-gpu bench bench-gpu build-gpu docs lint format clean

build: .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	$(BIN)/python examples/demo.py

# Two processes, whose idle threads must sleep rather than spin on each other's cores.
test: build
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

# What takes too long for CI.
check-full: build check-arm
	$(BIN)/python -m pytest -m full $(PYTEST_ARGS)
	$(BIN)/intel-ext bench --zoo

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
check-arm: .venv/requirements
	$(BIN)/cmake -S tests/kernels -B build/arm -G Ninja -DCMAKE_SYSTEM_NAME=Linux \
	  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(BIN)/cmake --build build/arm
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/check

bench: build
	$(BIN)/pip install --quiet -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/race.py

# These three use the torch that $(PYTHON) already has, and no network.
build-gpu:
	INTEL_EXT_CUDA=1 $(PYTHON) setup.py --quiet build_ext --inplace

test-gpu: build-gpu
	$(PYTHON) -m pytest --noconftest tests/test_devices.py $(PYTEST_ARGS)

bench-gpu: build-gpu
	PYTHONPATH=. $(PYTHON) benchmarks/gpu.py

docs: build
	$(BIN)/python docs/make_aten_table.py > docs/aten-ops.md
	$(BIN)/python docs/make_op_table.py > docs/op-table.md

lint: .venv/requirements
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

format: .venv/requirements
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

clean:
	rm -rf build intel_ext/*.so intel_ext/lib intel_ext/share intel_ext/include intel_ext/_build_info.py

.venv/requirements: requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -r $<
	touch $@

.venv/installed: .venv/requirements pyproject.toml
	@echo "Compiling intel_ext, which takes a few minutes the first time."
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
