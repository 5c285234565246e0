# Every target sets up what it needs: Python 3.11 or later, with venv, is all that must be there.
PYTHON ?= python3
TORCH := torch==2.13.0
LENS := "transformer-lens==4.5.*"
BIN := .venv/bin
LOWEST := .venv-lowest/bin
# Two workers with half the cores each. The settings of memory are explained in docs/performance.md.
HALF := $(shell $(PYTHON) -c "import os; print(max(1, os.cpu_count() // 2))")
TEST_ENV := OMP_NUM_THREADS=$(HALF) THP_MEM_ALLOC_ENABLE=1 MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_THRESHOLD_=1000000000
# Python compiles what it imports, and must be free to keep that. Compiling all the rest would double the time of the set-up.
INSTALL := pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST := pytest -q -n 2 --dist loadfile --no-loadscope-reorder
# The layers that meet the libraries. test_results.py also makes one result of every kind.
ON_LOWEST := $(addprefix tests/,models engine interventions data cli test_results.py test_migration.py)

.PHONY: demo test test-lowest quick-test lint bench api notebooks results

demo: .venv/.base
	$(BIN)/mechfourier demo

# The suites take turns, since workers that share a core need a third more of its time.
test:
	$(MAKE) -j 2 test-lowest lint .venv/.tagger
	$(TEST_ENV) $(BIN)/$(PYTEST)

test-lowest: .venv-lowest/.ready
	$(TEST_ENV) $(LOWEST)/$(PYTEST) -m "(not real and not slow) or both_versions" $(ON_LOWEST)

quick-test: .venv/.dev
	$(TEST_ENV) $(BIN)/$(PYTEST) -m "not real and not slow"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.base
	$(BIN)/$(INSTALL) -e ".[bench]"
	$(BIN)/python -m benchmarks

api: .venv/.base
	$(BIN)/python docs/make_api.py

results: .venv/.tagger
	$(BIN)/python docs/make_results.py

notebooks: .venv/.dev
	$(BIN)/python notebooks/build.py

# Without a GPU, take torch's CPU build and spare gigabytes of CUDA libraries: from wherever pip already finds it,
# else from PyTorch's own index. Where neither has one (macOS), the ordinary build is the small one.
%/.torch:
	$(PYTHON) -m venv $*
	if command -v nvidia-smi >/dev/null && nvidia-smi >/dev/null; then $*/bin/$(INSTALL) $(TORCH); else \
		$*/bin/$(INSTALL) $(TORCH)+cpu 2>/dev/null \
		|| $*/bin/$(INSTALL) $(TORCH) --index-url https://download.pytorch.org/whl/cpu \
		|| $*/bin/$(INSTALL) $(TORCH); fi
	touch $@

.venv/.base: pyproject.toml .venv/.torch
	$(BIN)/$(INSTALL) -e . $(LENS)
	touch $@

.venv/.dev: pyproject.toml .venv/.torch
	$(BIN)/$(INSTALL) -e ".[dev]" $(LENS)
	touch $@ .venv/.base

# The tests import the package from the checkout. Two installs of it at once would write the same egg-info.
.venv-lowest/.ready: pyproject.toml .venv-lowest/.torch
	$(LOWEST)/python tests/lowest.py > .venv-lowest/requirements.txt
	$(LOWEST)/$(INSTALL) -r .venv-lowest/requirements.txt
	touch $@

# spaCy's English model is not on PyPI. Without it one test is skipped.
.venv/.tagger: .venv/.dev
	if command -v micromamba >/dev/null; then \
		micromamba create -qy -p $(CURDIR)/.venv/tagger -c conda-forge --no-deps spacy-model-en_core_web_sm \
		&& cp -r $$(find .venv/tagger -type d -name 'en_core_web_sm*' -prune) .venv/lib/python*/site-packages/; \
	else $(BIN)/python -m spacy download en_core_web_sm || true; fi
	touch $@

.PRECIOUS: %/.torch
