PYTHON ?= python3
VENV ?= .venv
# The extra that brings Paddle: cpu, or gpu for paddlepaddle-gpu 2.6.2.
PADDLE ?= cpu
BIN := $(VENV)/bin
OLD := $(MAKE) VENV=.venv-2.6 PADDLE=gpu

.PHONY: demo docs test lint pytest test-2.6 test-system test-kubernetes test-gpu bench bench-wide

demo: $(VENV)/.examples
	$(BIN)/python examples/resnet50.py

test: lint pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes docs/api.md from the docstrings, and the site into build/site. A broken link fails it.
docs: $(VENV)/.docs
	$(BIN)/python tools/docs/api.py
	$(BIN)/mkdocs build

# One worker more than there are cores, as many tests wait for other processes.
pytest: $(VENV)/.dev
	$(BIN)/pytest -n $$(($$(nproc) + 1)) --maxprocesses 8 --dist loadfile --no-loadscope-reorder \
		--max-worker-restart 0

# The same tests on the GPU wheel of Paddle 2.6.2 (x86-64), which without a GPU runs on the CPU.
test-2.6:
	$(OLD) pytest

# Needs root, and the packages that .ci/system-setup installs.
test-system: $(VENV)/.dev
	$(BIN)/pytest -m system

# Real pods, on a cluster inside namespaces of its own. Needs root, Debian and micromamba.
test-kubernetes: $(VENV)/.dev .kubernetes/installed
	$(BIN)/pytest -m kubernetes tests/kubernetes

.kubernetes/installed: tests/kubernetes/install
	sh $< $(@D)

# Needs a GPU. With a Paddle 3 wheel of your own, run `pytest -m gpu` beside it instead.
test-gpu:
	$(OLD) .venv-2.6/.dev
	.venv-2.6/bin/pytest -m gpu

# Options go in BENCH, as in BENCH="--only MLP --device gpu".
bench: $(VENV)/.bench .venv-2.6-cpu
	$(BIN)/python -m benchmarks $(BENCH)

bench-wide: $(VENV)/.bench
	$(BIN)/python -m benchmarks.wide $(BENCH)

# For the comparison with Paddle's own parameter server.
.venv-2.6-cpu:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet --editable ".[examples]" paddlepaddle==2.6.2

# One stamp for each extra, so that a target installs only what it needs.
$(VENV)/.%: setup.cfg setup.py
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(PADDLE),$*]"
	touch $@
