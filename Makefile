PYTHON ?= python3
BIN := .venv/bin
# Extra arguments, as in `make serve ARGS="--port 8080"`.
ARGS ?=

# Python compiles the few modules that it needs on first use, which is far quicker than compiling all of torch.
PIP_INSTALL := $(BIN)/pip install --no-compile --constraint constraints.txt
BUILD_KERNELS := $(PYTHON) shard/shardline_shard/ops/cpu/build.py

.PHONY: serve serving best-kernels install test test-all lint unit integration clients long-unit long-integration
.PHONY: proto bench soak gpu-check

serve:
	@$(MAKE) --no-print-directory --jobs 2 serving
	$(BIN)/shardline serve $(ARGS)

# What serving needs: the server's own dependencies, and the kernels for this processor.
serving: .venv/serving best-kernels

best-kernels:
	-@$(BUILD_KERNELS) best

.venv/serving: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable .
	touch $@

# What development needs: the tools, and the kernels for every instruction set that this processor can test.
install: .venv/development
	@$(BUILD_KERNELS) supported

.venv/development: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --quiet --editable '.[dev]'
	touch $@ .venv/serving

# The integration tests run one at a time, which leaves a core for the linters.
test: install
	@$(MAKE) --no-print-directory --jobs 2 lint integration
	@$(MAKE) --no-print-directory unit

# Adds the slow tests, and those that need a browser, helm, Prometheus or other clients' environments.
test-all: test
	@$(MAKE) --no-print-directory --jobs 2 clients long-unit
	@$(MAKE) --no-print-directory long-integration

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

unit: install
	HF_HUB_OFFLINE=1 $(BIN)/pytest tests --numprocesses 2 -m 'not long' $(ARGS)

integration: install
	$(BIN)/pytest integration-tests -m 'not long' $(ARGS)

clients: install
	$(BIN)/python -m tests.clients

long-unit: install
	$(BIN)/pytest tests --numprocesses 2 --dist worksteal -m long $(ARGS)

# A file's tests share their servers. Two workers share the cores, so torch's idle threads must not spin.
# Building the wheel takes both cores, and Ray gives up if its start is slow, so those two run alone.
ALONE := integration-tests/test_packaging.py integration-tests/test_ray.py
long-integration: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest integration-tests --numprocesses 2 --dist loadfile -m long \
		$(addprefix --ignore ,$(ALONE)) $(ARGS)
	$(BIN)/pytest $(ALONE)

bench: install
	$(BIN)/python -m benchmarks.race $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

# Stubs load on any newer protobuf and on no older one, so they come from the oldest that pyproject.toml allows.
proto:
	$(PYTHON) -m venv .tools/proto
	.tools/proto/bin/pip install --quiet grpcio-tools==1.71.0
	.tools/proto/bin/python -m grpc_tools.protoc -I proto --python_out=proto --pyi_out=proto --grpc_python_out=proto \
		proto/shardline_proto/v1/generate.proto proto/shardline_proto/nodes.proto
