BIN := .venv/bin
PROMPT ?= In one sentence, what is a headrace in a water mill?

.PHONY: run test lint

run: .venv/installed
	$(BIN)/headrace run -p "$(PROMPT)" --temperature 0 --max-tokens 100

test: lint
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || python3 -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
