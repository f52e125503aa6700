PYTHON ?= python3
BIN = .venv/bin
INSTALLED = .venv/.installed

.PHONY: demo test test-full lint lab benchmark lock docs

demo: $(INSTALLED)
	@$(BIN)/pdl1 run params/demo.yaml

test: lint
	$(BIN)/pytest -m "not slow"

test-full: lint
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# PATH lets a cell or a terminal call `pdl1`. The file browser opens in notebooks/ and reaches the whole project.
lab: $(INSTALLED)
	PATH="$$PWD/$(BIN):$$PATH" jupyter lab --FileContentsManager.preferred_dir=notebooks

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks $(TILES)

docs: $(INSTALLED)
	$(BIN)/python -m pdl1lib.run.params_reference > docs/parameters.md

# Needs uv. It keeps the pinned versions where it can; add --upgrade to move them.
lock:
	uv pip compile -q pyproject.toml --extra dev --universal --python-version 3.11 --no-header --no-annotate -o requirements.lock

$(INSTALLED): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps -r requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps -e .
	touch $@
