# Each target does all the set-up that it needs, in .venv.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export INTEL_EXT_DEVELOP := 1

CXX_FILES = $(shell find benchmarks csrc examples tests -name '*.cpp' -o -name '*.cu' -o -name '*.h')

# What `make sanitize` runs: the tests of the kernels and of the ops' argument checks.
SANITIZED_TESTS = tests/ops/sanitized.py tests/ops/test_kernels.py tests/ops/test_ops.py \
  tests/ops/test_winograd.py tests/overrides/test_attention.py tests/ops/test_gradients.py \
  tests/ops/test_detection.py tests/nn/test_embeddings.py tests/overrides/test_overrides.py \
  tests/overrides/test_recurrent.py tests/overrides/test_backward_passes.py tests/optim/test_layerwise.py \
  tests/program \
  tests/ops/test_quantized_kernels.py tests/ops/test_int16.py tests/ops/test_volumes.py \
  tests/ops/test_library_tile.py tests/llm/test_decoding.py tests/overrides/test_int16_attention.py

.PHONY: build wheel demo test check-full check-arm sanitize sanitize-kernels sanitize-threads test-gpu \
  bench bench-gpu build-gpu docs lint format clean

build: .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

# For the torch in .venv and all its GPUs. It leaves out torch's libraries and OpenMP.
wheel: .venv/requirements
	$(BIN)/pip install --quiet auditwheel patchelf
	rm -rf build/wheel build/lib.* build/bdist.*
	CUDA_VISIBLE_DEVICES= INTEL_EXT_DEVELOP=0 INTEL_EXT_NAME_TORCH=1 \
	  $(BIN)/pip wheel --no-build-isolation --no-deps --wheel-dir build/wheel .
	$(BIN)/auditwheel repair --wheel-dir dist --exclude 'libtorch*' --exclude 'libc10*' \
	  --exclude 'libgomp*' --exclude 'libcuda*' build/wheel/*.whl

demo: build
	$(BIN)/python examples/demo.py

# Two processes, whose idle threads must sleep rather than spin on each other's cores.
test: build
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

# What takes too long for CI: hours, on two cores.
check-full: build check-arm sanitize sanitize-threads
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -m full -n 2 --dist worksteal $(PYTEST_ARGS)
	$(BIN)/intel-ext bench --zoo

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
check-arm: .venv/requirements
	$(BIN)/cmake -S tests/kernels -B build/arm -G Ninja -DCMAKE_SYSTEM_NAME=Linux \
	  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(BIN)/cmake --build build/arm
	# With NEON's dot product, and without.
	for cpu in neoverse-n1 cortex-a72; do \
	  qemu-aarch64 -cpu $$cpu -L /usr/aarch64-linux-gnu build/arm/check || exit; done

# A second copy of the package, built with AddressSanitizer and UBSan. Python is not, so GCC's
# runtime is preloaded, and libstdc++ for it to find `throw` in. New memory is filled with NaN.
# A report ends the process, so pytest must not hold back what is written to the descriptors.
sanitize: .venv/requirements
	INTEL_EXT_SANITIZE=1 INTEL_EXT_CUDA=0 $(BIN)/python setup.py --quiet build \
	  --build-lib build/sanitize/package
	cd build/sanitize/package && PYTHONPATH=$$PWD OMP_WAIT_POLICY=PASSIVE \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_fill_byte=255:max_malloc_fill_size=4194304 \
	  UBSAN_OPTIONS=print_stacktrace=1 \
	  $(BIN)/python -m pytest -n 2 --capture=sys $(abspath $(SANITIZED_TESTS)) $(PYTEST_ARGS)

# The short run, without torch.
sanitize-kernels: .venv/builders
	$(BIN)/cmake -S tests/kernels -B build/sanitize/kernels -G Ninja -DINTEL_EXT_SANITIZE=ON
	$(BIN)/cmake --build build/sanitize/kernels
	UBSAN_OPTIONS=print_stacktrace=1 build/sanitize/kernels/check

# ThreadSanitizer needs addresses that are not randomized.
sanitize-threads: .venv/requirements
	$(BIN)/cmake -S tests/threads -B build/sanitize/threads -G Ninja \
	  -DINTEL_EXT_TORCH_DIR="$$($(BIN)/python -c 'import torch; print(torch.__path__[0])')"
	$(BIN)/cmake --build build/sanitize/threads
	TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1 setarch -R build/sanitize/threads/check

bench: build
	$(BIN)/pip install --quiet -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/race.py

# These three use the torch that $(PYTHON) already has, and no network.
build-gpu:
	INTEL_EXT_CUDA=1 $(PYTHON) setup.py --quiet build_ext --inplace

test-gpu: build-gpu
	$(PYTHON) -m pytest --noconftest tests/ops/test_devices.py $(PYTEST_ARGS)

bench-gpu: build-gpu
	PYTHONPATH=. $(PYTHON) benchmarks/gpu.py

docs: build
	$(BIN)/python docs/make_aten_table.py > docs/aten-ops.md
	$(BIN)/python docs/make_op_table.py > docs/op-table.md

lint: .venv/requirements
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

format: .venv/requirements
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

clean:
	rm -rf build intel_ext/*.so intel_ext/lib intel_ext/share intel_ext/include intel_ext/_build_info.py

# Enough to compile the kernels while the rest is installed.
.venv/builders: requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c $< cmake ninja
	touch $@

.venv/requirements: requirements-dev.txt .venv/builders
	$(BIN)/pip install -r $<
	touch $@

.venv/installed: .venv/requirements pyproject.toml
	@echo "Compiling intel_ext, which the first time takes a quarter of an hour on two cores."
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
