# `make run` and `make test` set up all that they need in .venv, except for Debian's Chromium.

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

.PHONY: run test soak tools redis prometheus chromium gpu-check lint format protos clean

run: .venv/.run  ## Serve a model: make run ARGS="Qwen/Qwen3-0.6B --port 9000"
	$(BIN)/tasuki serve $(ARGS)

test: lint .venv/flash-attn tools  ## Every check: make test ARGS="-k handoff"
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

# The programs that the tests run. conda-forge's need no root, so they are tried first.
CONDA := $(shell command -v micromamba || command -v conda)
APT := $(shell command -v apt-get)
AS_ROOT = $$([ $$(id -u) = 0 ] || echo sudo)

# $(call have,PROGRAMS), $(call from_conda,PACKAGE,PROGRAMS) and $(call from_debian,PACKAGE)
have = (for each in $(1); do $(WITH_BIN) command -v $$each >/dev/null || exit; done)
from_conda = $(CONDA) create --yes --quiet --prefix $(abspath .venv/$(1)) --channel conda-forge $(1) && \
	ln -sf $(addprefix ../$(1)/bin/,$(2)) $(BIN)/
from_debian = $(AS_ROOT) $(APT) update && $(AS_ROOT) $(APT) install --yes --no-install-recommends $(1)
missing = { echo 'The tests need $(1), which could not be fetched: install it.'; exit 1; }

tools: redis prometheus chromium $(BIN)/docker-compose $(BIN)/kubectl

# Debian's redis-server is the same program as its redis-check-rdb, whose package starts no service.
redis: | $(BIN)/pip
	@$(call have,redis-server redis-cli) || \
	{ [ -n '$(CONDA)' ] && $(call from_conda,redis-server,redis-server redis-cli); } || \
	{ [ -n '$(APT)' ] && $(call from_debian,redis-tools) && \
		ln -sf /usr/bin/redis-check-rdb $(BIN)/redis-server; } || $(call missing,Redis)

# conda-forge has no promtool. Debian's package would start a service, so it is only unpacked.
prometheus: | $(BIN)/pip
	@$(call have,prometheus promtool) || \
	{ [ -n '$(APT)' ] && $(AS_ROOT) $(APT) update && mkdir -p .venv/prometheus && cd .venv/prometheus && \
		$(APT) download prometheus $$(apt-cache pkgnames promtool) && \
		for each in *.deb; do dpkg --extract $$each . && rm $$each || exit; done && \
		ln -sf ../prometheus/usr/bin/prometheus ../prometheus/usr/bin/promtool ../bin/; } || \
	$(call missing,Prometheus with promtool)

chromium:
	@$(call have,chromium) || { [ -n '$(APT)' ] && $(call from_debian,chromium); } || $(call missing,chromium)

# Here conda-forge comes before PATH, where a docker-compose is often the Python one, and too old.
$(BIN)/docker-compose: PACKAGE = docker-compose
$(BIN)/kubectl: PACKAGE = kubernetes-client
$(BIN)/docker-compose $(BIN)/kubectl: | $(BIN)/pip
	@{ [ -n '$(CONDA)' ] && $(call from_conda,$(PACKAGE),$(@F)); } || $(call have,$(@F)) || \
	$(call missing,$(@F) (or micromamba))
