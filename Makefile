PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# A torch to install first, as in `make setup TORCH=torch==2.13.0`. Without it, pip takes the newest.
TORCH ?=

.PHONY: setup demo test check test-libero test-lerobot test-gym bench

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(if $(TORCH),$(BIN)/python -m pip install '$(TORCH)')
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@

demo: setup
	$(BIN)/lightning-vla-eval demo

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal \
		--ignore tests/libero --ignore tests/lerobot --ignore tests/gym_envs

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-libero:
	TORCH='$(TORCH)' bash tests/libero/setup.sh
	.venv-libero/bin/python -m pytest -q tests/libero

test-lerobot:
	bash tests/lerobot/setup.sh
	.venv-lerobot/bin/python -m pytest -q tests/lerobot

test-gym: setup
	bash tests/gym_envs/setup.sh
	$(BIN)/python -m pytest -q tests/gym_envs

# Needs the checkpoint that `make demo` leaves.
bench: setup
	$(BIN)/python -m pip install numba
	$(BIN)/python benchmarks/energy.py
	$(BIN)/python benchmarks/callback_cost.py
	$(BIN)/python benchmarks/rollouts.py $(firstword $(wildcard runs/demo/*/checkpoints/*.ckpt))
	$(BIN)/python benchmarks/watch_cost.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/report_scale.py
