PYTHON ?= python3
BIN := .venv/bin
DEMO := SmolLM2-135M-Instruct-2bit.gguf

.PHONY: install demo test

install: .venv/installed

# torch goes in first and pinned, so that no other requirement chooses its version.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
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
