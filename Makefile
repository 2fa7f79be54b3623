# `make run` and `make test` set up all that they need in .venv.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
GENERATED := tasuki/wire/v1

# $(call protoc,FOLDER) writes the code for protos/ under FOLDER.
protoc = PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc --proto_path=protos \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) \
	protos/$(GENERATED)/*.proto

.PHONY: run test lint format protos clean

run: .venv/.run  ## Serve a model: make run ARGS="Qwen/Qwen3-0.6B --port 9000"
	$(BIN)/tasuki serve $(ARGS)

test: lint  ## Every check: make test ARGS="-k handoff"
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(call protoc,$$fresh) && \
		diff --brief --exclude='__*' $$fresh/$(GENERATED) core/$(GENERATED) || \
		{ echo 'The generated code is stale: run `make protos`.'; exit 1; }

format: .venv/.dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

protos: .venv/.dev
	$(call protoc,core)

clean:
	rm -rf .venv dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tasuki needs Python 3.11 or newer: set PYTHON.")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ .venv/.run
