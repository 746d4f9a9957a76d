PYTHON ?= python3
VENV := .venv
BUILD := build/dev
CONFORMANCE := PYTHONPATH=tests TORUS_PLATFORM=$${TORUS_PLATFORM:-cpu} python -m conformance
REWRITTEN := --rewritten --samples 1 --folder build/conformance-compile
TPU_COMPILER_CHECKS := \
    $(addprefix tpu-compiler-,tests models plans conformance conformance-compile bench)
LONG_CHECKS := conformance conformance-compile conformance-cuda \
    $(addprefix test-,scalars slice-writes aliasing stand-in \
    growth models vllm libraries cuda-libraries distributed training plans manifests sanitizers without-unity packaging)
ON_STAND_IN := PYTHONPATH=tests python -m stand_in
ENGINE_TESTS := caught_errors changing_sizes compile control_flow device errors modes random \
    recompiles same_bits saving tapes threads tpu_forms views
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: build demo test test-models conformance conformance-compile architectures test-aliasing \
    test-sanitizers test-packaging test-plans test-xla test-libraries test-growth \
    test-slice-writes test-scalars test-distributed test-titan test-training test-manifests \
    test-vllm test-cuda-libraries test-cuda-programs test-long test-without-unity test-programs test-stand-in conformance-cuda bench-stand-in \
    test-tpu-compiler $(TPU_COMPILER_CHECKS) require-libtpu \
    bench bench-embeddings bench-distributed lint lint-python lint-cpp format clean

# Builds what has changed, and installs the checkout into .venv.
build: $(VENV)/.demo-installed
	@echo "Building Torus. The first build takes a few minutes."
	@$(VENV)/bin/pip install --quiet --no-build-isolation --no-deps --editable . \
	    --config-settings build-dir=$(BUILD) \
	    $(foreach name,WERROR UNITY,--config-settings cmake.define.TORUS_$(name)=$(if $(CI),ON,OFF))

demo: build
	$(VENV)/bin/python examples/finetune.py

# The C++ tests and the stand-in runtime.
test-programs: build $(VENV)/.dev-installed
	@cmake --build $(BUILD) --target torus_tests stand_in || { \
	    echo "The C++ tests need GoogleTest: apt-get install libgtest-dev libgmock-dev"; exit 1; }

test: test-programs build/cuda-plugin/.installed build/vllm/.installed
	$(BUILD)/torus_tests --gtest_brief=1
	$(VENV)/bin/pytest -q --numprocesses 2 --dist loadfile

# It goes on after a failure. Until all have passed, the next run leaves out those that did.
test-long:
	@$(MAKE) --no-print-directory --keep-going $(LONG_CHECKS:%=build/passed/%)
	@rm -r build/passed

build/passed/%:
	$(MAKE) --no-print-directory $*
	@mkdir -p $(@D) && touch $@

# Files that are compiled as one can hide a missing include from each other.
test-without-unity: $(VENV)/.dev-installed
	cmake -S . -B build/without-unity -G Ninja -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python \
	    -DTORUS_UNITY=OFF -DTORUS_WERROR=ON
	cmake --build build/without-unity --target torus_tests stand_in _C --parallel $$(nproc) -- -k 0

# The pretrained models at their full size, in every mode.
test-models: build $(VENV)/.dev-installed
	$(VENV)/bin/pytest -q tests/test_models.py tests/test_zoo.py tests/test_lengths.py --full-size

# All of PyTorch's databases.
conformance: build $(VENV)/.dev-installed
	$(CONFORMANCE) $(ARGS)

# The operators in float32, padded and through torch.compile.
conformance-compile: build $(VENV)/.dev-installed
	$(CONFORMANCE) $(REWRITTEN) $(ARGS)

# Every architecture of transformers, in a small configuration.
architectures: build $(VENV)/.dev-installed
	PYTHONPATH=tests TORUS_PLATFORM=$${TORUS_PLATFORM:-cpu} python -m architectures $(ARGS)

# The programs that the two sweeps above have left, through jaxlib's verifier and XLA's CUDA plugin.
conformance-cuda: build $(VENV)/.dev-installed build/cuda-plugin/.installed
	$(CONFORMANCE).programs $(or $(ARGS),build/conformance/whole build/conformance-compile/part)

# The engine's tests, the demo and the jobs of two ranks, on the stand-in runtime.
test-stand-in: test-programs
	$(ON_STAND_IN) pytest -q $(ENGINE_TESTS:%=tests/test_%.py)
	$(ON_STAND_IN) python examples/finetune.py
	$(VENV)/bin/pytest -q --full-size tests/test_stand_in.py -k two_ranks

test-growth: build $(VENV)/.dev-installed
	TORUS_PLATFORM=$${TORUS_PLATFORM:-cpu} TORUS_CACHE_SIZE=0 python tests/many_programs.py

test-aliasing: build $(VENV)/.dev-installed
	XLA_FLAGS=--xla_backend_optimization_level=0 \
	    $(VENV)/bin/pytest -q --numprocesses 2 tests/test_aliasing.py \
	    tests/test_padding.py::test_random_programs --programs 100

# 20,000 random programs of slice writes. ARGS takes --resume, and --seeds FROM TO.
test-slice-writes: build $(VENV)/.dev-installed
	PYTHONPATH=tests TORUS_PLATFORM=$${TORUS_PLATFORM:-cpu} python -m slice_writes $(ARGS)

# Every op on tensors that share memory, and at the limits of every dtype. ARGS picks ops.
test-scalars: build $(VENV)/.dev-installed
	$(CONFORMANCE).overlap $(ARGS)
	$(CONFORMANCE).scalars $(ARGS)

test-sanitizers: $(VENV)/.dev-installed build
	tests/sanitizers/run address
	tests/sanitizers/run thread

# Installs a wheel and a git URL into a new environment, and then changes its torch.
test-packaging: $(VENV)/.dev-installed
	$(VENV)/bin/pytest -q tests/packaging/check_installs.py

# Rehearsals of large Llamas, of published jobs, and of collectives on up to 1,024 chips.
test-plans: build $(VENV)/.dev-installed
	$(VENV)/bin/pytest -q -s tests/plans/check_slices.py tests/plans/check_collectives.py \
	    tests/plans/check_published.py

# The same scripts on the real PyTorch/XLA and on Torus.
test-xla: build $(VENV)/.dev-installed build/peers/.installed
	$(VENV)/bin/pytest -q tests/peers/check_torch_xla.py

# The libraries' tests with a diffusion pipeline, and SmolLM2 behind transformers' server.
test-libraries: build $(VENV)/.dev-installed
	$(VENV)/bin/pytest -q tests/test_libraries.py tests/test_cpu_programs.py \
	    tests/serving/check_server.py --full-size

# vLLM: model families, sampling, SmolLM2 behind its server, and plans. ARGS goes to pytest.
test-vllm: test-programs build/vllm/.installed
	PYTHONPATH=tests python -m serving --full-size $(ARGS) \
	    $(addprefix tests/serving/check_,models.py sampling.py http.py)

# The libraries, when they believe in a GPU.
test-cuda-libraries: build $(VENV)/.dev-installed
	TORUS_FALLBACK=error HF_HUB_OFFLINE=1 $(VENV)/bin/torus run --cuda -m pytest -q \
	    tests/cuda_scripts/check_libraries.py

# Public scripts for CUDA, unedited. CHECKOUTS is a folder that has them, or is to get them.
test-cuda-programs: build $(VENV)/.dev-installed build/cuda-programs/.installed
	CHECKOUTS="$(abspath $(or $(CHECKOUTS),build/checkouts))" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	    build/cuda-programs/bin/python -m pytest -q tests/cuda_scripts/check_public.py $(ARGS)

test-distributed: build $(VENV)/.dev-installed
	$(VENV)/bin/pytest -q tests/test_distributed.py --full-size

# TorchTitan's debug Llama, with FSDP2 and tensor parallelism.
test-titan: build $(VENV)/.dev-installed build/titan/.installed
	$(VENV)/bin/pytest -q tests/titan/check_training.py

# Every mesh, more kills, a preemption, SmolLM2 on two processes, and the plans of the recipes.
test-training: build $(VENV)/.dev-installed
	$(VENV)/bin/pytest -q -rP --full-size tests/test_train.py tests/test_launch.py \
	    tests/training/check_recipes.py

# CRDS is a folder with the CustomResourceDefinitions of JobSet and Kueue.
test-manifests: build $(VENV)/.dev-installed build/cloud/.installed
	@test -d "$(CRDS)" || { echo "Give CRDS=FOLDER: see docs/developing.md."; exit 1; }
	build/cloud/bin/python -m pytest -q tests/cloud/check_manifests.py

# Every check that needs libtpu, which no command here installs.
test-tpu-compiler: require-libtpu
	@$(MAKE) --no-print-directory --keep-going $(TPU_COMPILER_CHECKS)

require-libtpu:
	@test -f "$(or $(TPU_LIBRARY_PATH),$(wildcard $(VENV)/lib/*/site-packages/libtpu/libtpu.so))" || { \
	    echo "Nothing was checked: libtpu, Google's TPU compiler, is neither in $(VENV) nor at" \
	        "TPU_LIBRARY_PATH. See docs/tpu-compiler.md." >&2; exit 1; }

$(TPU_COMPILER_CHECKS): require-libtpu build $(VENV)/.dev-installed

tpu-compiler-tests:
	$(VENV)/bin/pytest -q --tpu-compiler

tpu-compiler-models:
	$(VENV)/bin/pytest -q --tpu-compiler --full-size tests/test_models.py tests/test_lengths.py

tpu-compiler-plans:
	$(VENV)/bin/pytest -q -s --tpu-compiler tests/plans/check_slices.py \
	    tests/plans/check_collectives.py tests/training/check_recipes.py

tpu-compiler-conformance:
	$(CONFORMANCE) --tpu-compiler $(ARGS)

tpu-compiler-conformance-compile:
	$(CONFORMANCE) --tpu-compiler $(REWRITTEN) $(ARGS)

tpu-compiler-bench: build/peers/.installed
	$(VENV)/bin/python -m benchmarks --tpu-compiler --folder build/bench-tpu-compiler

# An environment that sees the packages of $(VENV), behind its own.
define overlay
	$(PYTHON) -m venv $(@D)
	$(VENV)/bin/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
	    > $$(echo $(@D)/lib/*/site-packages)/development.pth
endef

build/titan/.installed build/cloud/.installed build/cuda-programs/.installed: \
    build/%/.installed: requirements/%.txt
	$(overlay)
	$(@D)/bin/pip install -r $<
	@touch $@

build/vllm/.installed: src/torch_torus/vllm/__init__.py | build $(VENV)/.dev-installed
	$(overlay)
	$(@D)/bin/python -m torch_torus install-vllm
	@touch $@

# Apart from $(VENV), where JAX would try to start it.
build/cuda-plugin/.installed: requirements/cuda-plugin.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --upgrade --no-deps --target $(@D) -r $<
	@touch $@

bench: build $(VENV)/.dev-installed build/peers/.installed build/cuda-plugin/.installed \
    build/vllm/.installed
	PYTHONPATH=build/cuda-plugin JAX_PLATFORMS=cpu $(VENV)/bin/python -m benchmarks $(ARGS)

bench-embeddings: build
	$(VENV)/bin/python -m benchmarks.embeddings

bench-stand-in: test-programs
	$(ON_STAND_IN) python -m benchmarks.stand_in

bench-distributed: build
	$(VENV)/bin/python -m benchmarks.scaling $(ARGS)

build/peers/.installed: requirements/peers.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -r $<
	@touch $@

CLANG_FORMAT ?= clang-format-19
CLANG_TIDY ?= clang-tidy-19
CPP_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h')

# Side by side, since mypy uses one core.
lint: build $(VENV)/.dev-installed
	@$(MAKE) --no-print-directory --jobs 2 --output-sync lint-python lint-cpp

lint-python:
	ruff format --check .
	ruff check .
	mypy

lint-cpp:
	$(CLANG_FORMAT) --dry-run --Werror $(CPP_FILES)
	run-$(CLANG_TIDY) -quiet -p $(BUILD) -extra-arg=-Wno-error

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
