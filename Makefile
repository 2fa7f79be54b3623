# `make run` and `make test` set up all that they need in .venv.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
SOURCES := $(CURDIR)/core:$(CURDIR)/gateway:$(CURDIR)/prefill_svc:$(CURDIR)/decode_svc:$(CURDIR)/loadtest
WITH_BIN := PATH="$(abspath $(BIN)):$$PATH"
GENERATED := tasuki/wire/v1

# $(call protoc,FOLDER) writes the code for protos/ under FOLDER.
protoc = $(WITH_BIN) python -m grpc_tools.protoc --proto_path=protos \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) \
	protos/$(GENERATED)/*.proto

.PHONY: run test soak redis gpu-check lint format protos clean

run: .venv/.run  ## Serve a model: make run ARGS="Qwen/Qwen3-0.6B --port 9000"
	$(BIN)/tasuki serve $(ARGS)

test: lint .venv/flash-attn redis  ## Every check: make test ARGS="-k handoff"
	$(WITH_BIN) pytest $(ARGS)

soak: .venv/.dev redis  ## Thousands of requests to a cluster whose parts keep failing
	$(WITH_BIN) python -m tests.cluster.soak $(ARGS)
	$(WITH_BIN) python -m tests.cluster.partition

# Offline, so it installs nothing: it uses .venv if `make test` has made one, and otherwise PYTHON.
gpu-check: GPU_PYTHON = PYTHONPATH=$(SOURCES) HF_HUB_OFFLINE=1 $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check:  ## The GPU tests, and then the GPU's figures
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no GPU.")'
	$(GPU_PYTHON) -m pytest tests/gpu -m 'not hostonly' $(ARGS)
	$(GPU_PYTHON) -m benchmarks.gpu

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

# Never installed: the tests only read the signatures of the functions that we call.
.venv/flash-attn: constraints.txt | .venv/.dev
	rm -rf $@ $@.part
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE $(BIN)/python -m pip download --constraint constraints.txt \
		--no-deps --no-build-isolation --dest $@.part flash-attn flash-attn-4
	mv $@.part $@

# The tests need a real redis-server. conda-forge's needs no root, so it is tried first.
# Debian's is the same program as its redis-check-rdb, whose package starts no service.
redis: | $(BIN)/pip
	@$(WITH_BIN) command -v redis-server >/dev/null || \
	if conda=$$(command -v micromamba || command -v conda); then \
		$$conda create --yes --quiet --prefix $(abspath .venv/redis) --channel conda-forge redis-server && \
		ln -s ../redis/bin/redis-server $(BIN)/; \
	elif command -v apt-get >/dev/null; then \
		root=$$([ $$(id -u) = 0 ] || echo sudo); \
		$$root apt-get update && $$root apt-get install --yes redis-tools && \
		ln -s /usr/bin/redis-check-rdb $(BIN)/redis-server; \
	else \
		echo 'Install redis-server, or micromamba so that it can be fetched.'; exit 1; \
	fi
