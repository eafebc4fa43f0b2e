PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: .venv/.installed
	sh scripts/demo.sh $(CURDIR)/$(BIN)/autokernel-ci

# One thread each: OpenMP threads that wait for a busy core slow everything a hundredfold.
test: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# One folder at a time: kernels/rmsnorm.py and cpu/rmsnorm.py have the same module name.
lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for source in autokernel_ci reference kernels cuda cpu benchmarks; do $(BIN)/mypy $$source || exit; done
