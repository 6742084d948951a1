# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
BASE ?= HEAD~1
NEW ?= HEAD

# The same code at narrower widths: 128-bit registers, and AVX2 on a machine that has AVX-512.
WIDTHS = "x86-64 +sse4.2" "haswell +avx,+avx2,+fma,+f16c"
OTHER_PYTHONS ?= python3.10 python3.13

.PHONY: test test-widths test-all demo demo-language-model lint bench bench-quick bench-compare clean

test: $(VENV)/test.installed $(VENV)/cuda.tried
	$(BIN)/python -m pytest -n auto --dist loadfile $(ARGS)

test-widths: $(VENV)/test.installed
	@test "$$(uname -m)" = x86_64 || exit 0; for width in $(WIDTHS); do set -- $$width; echo "== $$1"; \
	  NUMBA_CPU_NAME=$$1 NUMBA_CPU_FEATURES=$$2 $(BIN)/python -m pytest -q -n auto -k "not gpu and not cuda" $(ARGS) || exit; \
	done

test-all: test test-widths
	for python in $(OTHER_PYTHONS); do $(MAKE) test PYTHON=$$python VENV=.venv-$$python || exit; done

demo: $(VENV)/examples.installed
	$(BIN)/python examples/colour_transfer.py
	$(BIN)/python examples/digits_regression.py
	$(BIN)/python examples/cox_regression.py
	$(BIN)/python examples/text_classifier.py

# Downloads a model of 353 MB.
demo-language-model: $(VENV)/language-model.installed
	$(BIN)/python examples/weight_rounding.py

lint: $(VENV)/lint.installed $(VENV)/examples.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# In the virtual environment itself, so that peers installed there are timed too.
bench: $(VENV)/asv.configured
	$(BIN)/asv run --python=same --show-stderr $(ARGS)

bench-quick: $(VENV)/asv.configured
	$(BIN)/asv run --quick --show-stderr $(ARGS) HEAD^!

bench-compare: $(VENV)/asv.configured
	$(BIN)/asv continuous --factor 1.1 --split $(ARGS) $(BASE) $(NEW)

clean:
	rm -rf .venv .venv-* .asv output

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip

.PRECIOUS: $(VENV)/%.installed
$(VENV)/%.installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(VENV)/cuda.tried: setup.cfg | $(BIN)/python
	$(MAKE) $(VENV)/test-cuda.installed || echo "No CUDA compiler for this machine: the GPU tests will be skipped."
	touch $@

$(VENV)/asv.configured: $(VENV)/bench.installed
	$(BIN)/asv machine --yes
	touch $@
