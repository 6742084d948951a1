# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
BASE ?= HEAD~1
NEW ?= HEAD
EXTRA ?= cuda13
old_bindings_cuda12 = 12.9.4
old_bindings_cuda13 = 13.0.3

# The same code at narrower widths: 128-bit registers, and AVX2 on a machine that has AVX-512.
WIDTHS ?= sse4 $(if $(shell grep -s -m1 avx512f /proc/cpuinfo),avx2)
sse4 = NUMBA_CPU_NAME=x86-64 NUMBA_CPU_FEATURES=+sse4.2
avx2 = NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+f16c

OLDEST_PYTHON ?= python3.10
PYMC_PYTHON ?= python3.12
NEWEST_PYTHON ?= python3.13
# Each `>=` of install_requires, as `==`.
OLDEST_PACKAGES = $(shell sed -n '/^install_requires/,/^$$/s/>=/==/p' setup.cfg)

ON_CPU = -m pytest -q -n auto --dist loadfile -k "not gpu and not cuda"
PROPERTIES = tests/test_checked.py tests/op_types/test_linearity.py
PTX = tests/cuda/test_compiled.py tests/cuda/test_install.py
EXAMPLES = $(filter-out examples/weight_rounding.py examples/%_nuts.py,$(sort $(wildcard examples/*.py)))

.PHONY: test test-ptx test-widths test-oldest test-newest test-slow test-properties test-install test-all
.PHONY: test-peers test-cuda-extra test-arm test-windows answers
.PHONY: demo examples examples-nuts demo-language-model docs figures lint bench bench-quick bench-compare clean

test: $(VENV)/test.installed $(VENV)/cuda.tried
	$(BIN)/python -m pytest -n auto --dist loadfile $(ARGS)

test-ptx: $(VENV)/test.installed $(VENV)/cuda.tried
	$(BIN)/python -m pytest -m slow $(PTX) $(ARGS)

test-widths: $(VENV)/test.installed
ifeq ($(shell uname -m),x86_64)
	$(foreach width,$(WIDTHS),$($(width)) $(BIN)/python $(ON_CPU) $(ARGS) &&) true
endif

test-oldest:
	$(MAKE) .venv-oldest/test.installed VENV=.venv-oldest PYTHON=$(OLDEST_PYTHON) PINS="$(OLDEST_PACKAGES)"
	.venv-oldest/bin/python -m numkern info
	.venv-oldest/bin/python $(ON_CPU) $(ARGS)

# Without the CUDA compiler, which may hold NumPy back.
test-newest:
	$(MAKE) .venv-newest/test.installed VENV=.venv-newest PYTHON=$(NEWEST_PYTHON)
	.venv-newest/bin/python -m numkern info
	.venv-newest/bin/python $(ON_CPU) $(ARGS)

# One at a time, because some of these take 5 GB.
test-slow: $(VENV)/test.installed $(VENV)/cuda.tried
	$(BIN)/python -m pytest -m slow $(addprefix --ignore ,$(PROPERTIES) $(PTX)) $(ARGS)

test-properties: $(VENV)/test.installed
	NUMKERN_EXAMPLES=300 $(BIN)/python -m pytest -n auto -m slow $(PROPERTIES) $(ARGS)

test-install: $(VENV)/test-install.installed
	$(BIN)/python tools/check_install.py

# All that needs PyTorch, JAX or PyTensor, which `make test` skips unless they are installed.
test-peers: $(VENV)/test.installed $(VENV)/cuda.tried $(VENV)/test-peers.installed
	$(BIN)/python -m pytest -n auto --dist loadfile -k "torch or jax" tests docs $(ARGS)
	$(MAKE) .venv-pymc/test-samplers.installed VENV=.venv-pymc PYTHON=$(PYMC_PYTHON)
	.venv-pymc/bin/python -m pytest -n auto tests/pytensor docs/pytensor.rst docs/jax.rst $(ARGS)

# The extra as a user gets it: alone in a new environment, with the real CuPy. It needs no GPU.
# Only an old cuda-bindings is there before it, as PyTorch leaves one.
test-cuda-extra:
	rm -rf .venv-$(EXTRA)
	$(MAKE) .venv-$(EXTRA)/bin/python VENV=.venv-$(EXTRA)
	.venv-$(EXTRA)/bin/python -m pip install --quiet "cuda-bindings==$(old_bindings_$(EXTRA))"
	$(MAKE) .venv-$(EXTRA)/$(EXTRA).installed VENV=.venv-$(EXTRA)
	.venv-$(EXTRA)/bin/python tools/check_cuda_extra.py
	rm -rf .venv-$(EXTRA)

# Every op and derivative, exp and log, the threads and the cache, on another kind of machine.
ELSEWHERE = -m pytest -q -p no:cacheprovider tests/cpu tests/lanes tests/runtime tests/other_machines
export NUMKERN_ANSWERS = output/answers.pickle

answers: $(VENV)/test.installed
	$(BIN)/python -m tests.other_machines.answers $(NUMKERN_ANSWERS)

# Emulation is 15 times as slow. So each op has one example, most in one precision, and few tests start a process.
ARM_TESTS = (same_answers and not further and (float32 or log_softmax)) or within_two_ulp or half_precision
ARM_TESTS += or flushing_caller_started or eight_python_threads or (long_call and many) or second_process

test-arm: answers
	PYTHON=$(BIN)/python tools/on_arm.sh $(ELSEWHERE) -k "$(ARM_TESTS)" $(ARGS)

test-windows: answers
	PYTHON=$(BIN)/python tools/on_windows.sh $(ELSEWHERE) -k "not gpu" $(ARGS)

test-all: test-peers test-cuda-extra test-arm test-windows
test-all: test test-ptx test-widths test-oldest test-newest test-slow test-properties test-install

demo: $(VENV)/examples.installed
	$(BIN)/python examples/colour_transfer.py

examples: $(VENV)/examples.installed
	@for example in $(EXAMPLES); do echo "== $$example"; $(BIN)/python $$example || exit; done

examples-nuts:
	$(MAKE) .venv-pymc/samplers.installed VENV=.venv-pymc PYTHON=$(PYMC_PYTHON)
	@for example in examples/*_nuts.py; do echo "== $$example"; .venv-pymc/bin/python $$example || exit; done

# Downloads a model of 353 MB.
demo-language-model: $(VENV)/language-model.installed
	$(BIN)/python examples/weight_rounding.py

docs: $(VENV)/docs.installed
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs docs/_build

# Rewrites every measured figure in the README and the manual. It needs a quiet machine and a C++ compiler.
figures: $(VENV)/figures.installed
	$(BIN)/python tools/measure_jobs.py
	$(BIN)/python tools/measure_speed.py
	$(BIN)/python tools/measure_overheads.py
	$(BIN)/python tools/measure_floors.py
	$(BIN)/python tools/sweep.py docs/sweep.png
	$(BIN)/python tools/measure_accuracy.py
	$(BIN)/python tools/compare_answers.py
	$(MAKE) .venv-pymc/samplers.installed VENV=.venv-pymc PYTHON=$(PYMC_PYTHON)
	.venv-pymc/bin/python tools/measure_hosts.py

lint: $(VENV)/lint.installed $(VENV)/examples.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# In the virtual environment itself, so that peers installed there are timed too.
bench: $(VENV)/asv.configured
	$(BIN)/asv run --python=same --show-stderr $(ARGS)

bench-quick: $(VENV)/asv.configured
	$(BIN)/asv run --quick --show-stderr $(ARGS) HEAD^!

bench-compare: $(VENV)/asv.configured
	$(BIN)/asv continuous --factor 1.1 --split $(ARGS) $(BASE) $(NEW)

clean:
	rm -rf .venv .venv-* .asv docs/_build output

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip

.PRECIOUS: $(VENV)/%.installed
$(VENV)/%.installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]" $(PINS)
	touch $@

$(VENV)/cuda.tried: setup.cfg | $(BIN)/python
	$(MAKE) $(VENV)/test-cuda.installed || echo "No CUDA compiler for this machine: the GPU tests will be skipped."
	touch $@

$(VENV)/asv.configured: $(VENV)/bench.installed
	$(BIN)/asv machine --yes
	touch $@
