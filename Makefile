VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
DEMO := SmolLM2-135M-Instruct-2bit.gguf

.PHONY: install demo test

install: .venv/installed

IS_RIGHT := -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))' 2> /dev/null

.venv/installed: pyproject.toml .python-version
	@$(PYTHON) $(IS_RIGHT) || { \
	  echo "error: this needs Python $(VERSION), and $(PYTHON) is missing or another version." >&2; \
	  echo "Get it with 'uv python install $(VERSION)', 'pyenv install $(VERSION)' or from python.org," >&2; \
	  echo "or name it: make PYTHON=/path/to/python$(VERSION)" >&2; exit 1; }
	$(BIN)/python $(IS_RIGHT) || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(DEMO): | .venv/installed
	$(BIN)/svdllm-export --target gguf --bits 2

demo: install $(DEMO)
	$(BIN)/svdllm run $(DEMO) -p "How do I make a cup of tea?" -n 200 --seed 0

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile
