PYTHON ?= python3
BIN := .venv/bin
# Two processes share the cores, so PyTorch's idle threads must sleep and not spin.
export OMP_WAIT_POLICY ?= passive
PYTEST := -m pytest --numprocesses 2 --dist loadscope

.PHONY: demo test test-slow test-samples fuzz lint test-lowest test-arm test-gpu test-tritons test-cortex

demo: .venv/installed
	$(BIN)/backthrough demo

test: .venv/installed
	$(BIN)/python $(PYTEST) -m "not slow"

# These start processes or a browser, compile many kernels, or run a comparison of every task.
test-slow: .venv/installed
	$(BIN)/python $(PYTEST) -m slow

# A thousand fresh random programs take about a quarter of an hour.
fuzz: .venv/installed
	$(BIN)/python tests/fuzz.py $(FUZZ)

# PyTorch's own samples of each operator. Importing them changes its global settings, so they have a process of their own.
SAMPLES ?= 20
test-samples: .venv/installed
	BACKTHROUGH_SAMPLES=$(SAMPLES) $(BIN)/python -m pytest tests/engine/test_samples.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every library is at its lower bound but PyTorch, whose bound `test-arm` covers with a small CPU build.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/python $(PYTEST)

# Emulation is slow, so the default is the tests that meet each kind of generated code once.
ARM_TESTS ?= @tests/arm.txt
test-arm: .venv-arm/installed
	PYTHONPATH=src .venv-arm/bin/python $(PYTEST) $(ARM_TESTS)

# Without a GPU these run in Triton's interpreter. `-rP` prints the table of registers and spills.
test-gpu: .venv-triton/installed
	BACKTHROUGH_TEST_GPU=1 PYTHONPATH=$(CURDIR)/.venv-triton $(BIN)/python $(PYTEST) -rP tests/gpu

# Every kernel must build on each Triton that the `gpu` extra allows. Each takes a gigabyte, so none is kept.
TRITONS ?= 3.6 3.7 3.8 3.9
test-tritons: .venv/installed
	set -e; folder=$(CURDIR)/.venv-tritons; trap 'rm -rf "$$folder"' EXIT; \
	for version in $(TRITONS); do \
		rm -rf "$$folder"; \
		$(BIN)/python -m pip install --no-deps --no-compile --target "$$folder" "triton==$$version.*"; \
		BACKTHROUGH_TEST_GPU=1 PYTHONPATH="$(CURDIR)/src:$$folder" TRITON_CACHE_DIR="$$folder/cache" \
			$(BIN)/python -m pytest tests/gpu/test_builds.py; \
	done

# This needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm, which take 850 MB.
test-cortex: .venv/installed
	BACKTHROUGH_TEST_CORTEX=1 $(BIN)/python $(PYTEST) tests/streaming/test_cortex.py

# TORCH_INDEX names another package index for PyTorch alone, such as the one of its CPU builds.
define environment
	$(PYTHON) -m venv $(@D)
	$(if $(TORCH_INDEX),$(@D)/bin/python -m pip install --constraint constraints.txt --index-url $(TORCH_INDEX) torch)
endef

.venv/installed: pyproject.toml constraints.txt
	$(environment)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv-lowest/installed: pyproject.toml constraints.txt scripts/lowest_versions.py
	$(environment)
	$(PYTHON) scripts/lowest_versions.py torch > $(@D)/lowest.txt
	$(@D)/bin/python -m pip install --constraint constraints.txt --constraint $(@D)/lowest.txt --editable ".[test]"
	touch $@

# Triton takes a gigabyte, so it lies apart from the other tests. On a GPU, PyTorch's own Triton is used.
.venv-triton/installed: .venv/installed
	rm -rf $(@D) && mkdir $(@D)
	$(BIN)/python -c "import torch, triton; assert torch.cuda.is_available()" 2>/dev/null \
		|| $(BIN)/python -m pip install --no-deps --no-compile --target $(@D) "triton==3.9.*"
	touch $@

.venv-arm/installed: pyproject.toml scripts/lowest_versions.py scripts/emulate_arm.sh
	rm -rf $(@D)
	scripts/emulate_arm.sh $(@D) $(PYTHON)
	touch $@
