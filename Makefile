PYTHON ?= python3
VENV := .venv
BUILD := build/dev
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: build demo test test-models test-ops test-packaging bench lint format clean

# Builds what has changed, and installs the checkout into .venv.
build: $(VENV)/.demo-installed
	@echo "Building Torus. The first build takes a few minutes."
	@$(VENV)/bin/pip install --quiet --no-build-isolation --no-deps --editable . \
	    --config-settings build-dir=$(BUILD) --config-settings cmake.define.TORUS_WERROR=$(if $(CI),ON,OFF)

demo: build
	$(VENV)/bin/python examples/finetune.py

test: build $(VENV)/.dev-installed
	@cmake --build $(BUILD) --target torus_tests || { \
	    echo "The C++ tests need GoogleTest: apt-get install libgtest-dev libgmock-dev"; exit 1; }
	$(BUILD)/torus_tests --gtest_brief=1
	$(VENV)/bin/pytest -q --numprocesses 2 --dist loadfile

# The pretrained models at their full size, in every mode and through the TPU compiler.
test-models: build $(VENV)/.dev-installed
	$(VENV)/bin/pytest -q tests/test_models.py --full-size

# Many more of PyTorch's samples for each lowering.
test-ops: build $(VENV)/.dev-installed
	$(VENV)/bin/pytest -q --numprocesses 2 tests/test_ops.py --samples 20

# Installs a wheel and a git URL into new environments, on the newest and the oldest torch.
test-packaging: $(VENV)/.dev-installed
	$(VENV)/bin/pytest -q tests/packaging/check_installs.py

bench: build
	$(VENV)/bin/python benchmarks/run.py $(ARGS)

CLANG_FORMAT ?= clang-format-19
CLANG_TIDY ?= clang-tidy-19
CPP_FILES = $(shell find csrc tests/cpp -name '*.cpp' -o -name '*.h')

lint: build $(VENV)/.dev-installed
	ruff format --check .
	ruff check .
	mypy
	$(CLANG_FORMAT) --dry-run --Werror $(CPP_FILES)
	@printf '%s\n' $(filter %.cpp,$(CPP_FILES)) | xargs -P $$(nproc) -n 1 \
	    $(CLANG_TIDY) --quiet -p $(BUILD) --extra-arg=-Wno-error

format: $(VENV)/.dev-installed
	ruff format .
	$(CLANG_FORMAT) -i $(CPP_FILES)

clean:
	rm -rf build dist

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%-installed: requirements/%.txt requirements/demo.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install -r $<
	@touch $@
