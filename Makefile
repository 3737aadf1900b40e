# Each target sets up the virtual environment that it needs, with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
BASE ?= main
LAWS := $(addprefix tests/transforms/test_,jit_law.py jit_control.py control_derivatives.py idle_members.py custom_vjp.py)
BIN := $(VENV)/bin

.PHONY: demo test test-oldest hunt check-gpu lint notebooks docs bench bench-compare

demo: $(VENV)/.examples
	$(BIN)/python examples/digits_ensemble.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 $(ARGS)

# The oldest versions that pyproject.toml allows, in an environment of their own. The tests that compare with
# tensordict are skipped there. OLDEST may name an environment that already has that torch, such as a conda one.
OLDEST ?= .venv-oldest
test-oldest:
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet "torch==2.9.*" "numpy==2.0.*" "optree==0.17.*" --editable ".[tests]"
	$(OLDEST)/bin/python -m pytest -q -n 2 $(ARGS)

# Thousands of generated programs, and torch's operator database, under jit, vmap and grad.
hunt: $(VENV)/.dev
	$(BIN)/python tests/hunt/hunt.py $(ARGS)

# The laws on a GPU, and then the benchmarks there.
check-gpu: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'this torch sees no CUDA device'"
	$(BIN)/pytest -q tests/backends/test_device.py -k inductor
	$(BIN)/pytest -q --default-device=cuda $(LAWS)
	$(MAKE) bench DEVICE=cuda ARGS="-k 'jit or ppo or programs or ensembles'"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --strict --follow-imports=silent tests/typed_program.py
	$(BIN)/lint-imports --no-cache

notebooks: $(VENV)/.docs
	$(BIN)/pytest -q -n 2 notebooks

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs docs/_build/html

# For a GPU: make bench DEVICE=cuda. For a part: make bench ARGS="-k ensembles".
bench: $(VENV)/.bench
	mkdir -p .benchmarks
	$(BIN)/pytest -q benchmarks --device=$(DEVICE) --benchmark-quiet --benchmark-json=.benchmarks/results.json $(ARGS)
	$(BIN)/python benchmarks/report.py .benchmarks/results.json --plot .benchmarks/ensembles.png

bench-compare: $(VENV)/.bench
	$(BIN)/python benchmarks/compare.py $(BASE)

# A stamp file for each extra.
$(VENV)/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
