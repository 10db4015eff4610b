PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: install install-ros demo test test-e2e test-lerobot lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@

install-ros: .venv-ros/installed

.venv-ros/installed: tests/ros/requirements.txt tests/ros/versions.txt constraints.txt
	$(PYTHON) -m venv .venv-ros
	.venv-ros/bin/python -m pip install -c constraints.txt -r tests/ros/requirements.txt
	touch $@

.venv-lerobot/installed: tests/lerobot/requirements.txt
	$(PYTHON) -m venv .venv-lerobot
	.venv-lerobot/bin/python -m pip install --no-compile -r $<
	touch $@

demo: install
	$(BIN)/sim2real demo

test: install
	$(PYTEST) -m "not e2e"

test-e2e: install
	$(PYTEST) -m e2e

# The import comes first, since the tests would skip without it.
test-lerobot: .venv-lerobot/installed
	.venv-lerobot/bin/python -c "import lerobot"
	.venv-lerobot/bin/python -m pytest --noconftest tests/runtime/test_lerobot.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
