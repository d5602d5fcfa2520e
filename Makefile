PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The tests keep their objects out of the user's cache.
PYTEST := TENSORKILN_CACHE_DIR=$(CURDIR)/build/test-cache $(BIN)/pytest -q -n auto --dist worksteal

.PHONY: demo test test-full lint

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(PYTEST) -m 'not slow'

test-full: test $(VENV)/.torch-npu $(VENV)/.tensorrt
	TORCH_NPU_FOLDER=$(VENV)/torch-npu $(PYTEST) -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The demo leaves out PyTorch and the other large packages that only the tests need.
$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[hub]' onnxruntime
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@

# Only slow tests use it, and it is 230 MB.
$(VENV)/.tensorrt: $(VENV)/.dev
	$(INSTALL) --editable '.[tensorrt]'
	touch $@

# A test needs only its headers. It lies apart, since PyTorch would load it on import, and fail with no toolkit.
$(VENV)/.torch-npu: | $(BIN)/python
	$(INSTALL) --no-deps --upgrade --target $(VENV)/torch-npu torch-npu==2.13.0
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
