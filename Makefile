# On Debian 12, each target installs what it lacks. docs/development.md covers other systems.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
MESH ?= tp=2
PROMPT ?= Why is the sky blue?
CMAKE_FLAGS ?=
FUZZ_SECONDS ?= 300
# Holds what outlives a checkout: the tests' Python environment and clang-tidy's results.
export KERF_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kerf

TEST_BIN = $(KERF_CACHE)/test-env/bin
CXX_FILES = $(shell find docs include lib runtime tools test \
              -name '*.cpp' -o -name '*.h' -o -name '*.c' -o -name '*.cu' -o -name '*.cuh')
COMPILERS = $(if $(wildcard build/CMakeCache.txt)$(filter environment command,$(origin CXX)),,\
              -DCMAKE_C_COMPILER=clang-22 -DCMAKE_CXX_COMPILER=clang++-22)

# Tests run with assertions, and measurements without. Other targets keep the build as it is.
ASSERTIONS = $(if $(filter test test-all,$(MAKECMDGOALS)),-DKERF_ASSERTIONS=ON,\
               $(if $(filter bench gpu-kit,$(MAKECMDGOALS)),-DKERF_ASSERTIONS=OFF))
TIMED = @scripts/timed

.PHONY: all configure demo serve test test-all architectures test-env lint format docs generate \
        bench fuzz gpu-kit everything clean
.NOTPARALLEL:

## The commands, in build/bin.
all: configure build/bin/kerf
	cmake --build build --target commands

configure:
	$(TIMED) packages scripts/install-packages
	cmake -S . -B build -G Ninja --log-level=WARNING $(COMPILERS) $(ASSERTIONS) $(CMAKE_FLAGS)

# Installing mostly waits for the network and the disk, so it runs beside the build.
everything: configure
	$(TIMED) "build and installs" sh -c '$(MAKE) -s -o configure build/bin/kerf test-env & \
	  cmake --build build; built=$$?; wait $$! && exit $$built'

build/bin/kerf: pyproject.toml | configure
	python3 -m venv build/venv
	build/venv/bin/pip install --quiet --config-settings=wheel.cmake=false --editable '.[serve]'
	mkdir -p build/bin && ln -sf ../venv/bin/kerf $@ && touch $@

test-env: configure
	@scripts/install-test-env $(KERF_CACHE)/test-env

demo: all
	build/bin/kerf generate $(MODEL) --mesh $(MESH) "$(PROMPT)"

serve: all
	build/bin/kerf serve $(MODEL) --mesh $(MESH)

test: everything
	$(TIMED) ctest ctest --test-dir build --output-on-failure --parallel 2
	$(TIMED) pytest $(TEST_BIN)/python -m pytest --numprocesses 2 --dist worksteal \
	  --ignore test/e2e/test_packages.py $(PYTEST_FLAGS)
	$(TIMED) "installed packages" $(TEST_BIN)/python -m pytest test/e2e/test_packages.py

test-all: PYTEST_FLAGS += --sample=1
test-all: test architectures

architectures: everything
	$(TIMED) architectures env PYTHONPATH=python $(TEST_BIN)/python test/e2e/architectures.py \
	  --write docs/models.md
	$(TIMED) encoders env PYTHONPATH=python $(TEST_BIN)/python test/e2e/encoders.py \
	  --write docs/pytorch.md

lint: everything
	@clang-format-22 --dry-run --Werror $(CXX_FILES)
	$(TEST_BIN)/ruff check
	$(TEST_BIN)/ruff format --check
	$(TEST_BIN)/python scripts/generate --check
	$(TIMED) mypy $(TEST_BIN)/mypy
	$(TIMED) clang-tidy .ci/tidy build

format: test-env
	@clang-format-22 -i $(CXX_FILES)
	$(TEST_BIN)/ruff format

generate: test-env
	$(TEST_BIN)/python scripts/generate

docs: configure
	cmake --build build --target KerfReference
	cp build/reference/*.md docs/reference/

# llama.cpp is built from source, so that it is made for this processor.
$(KERF_CACHE)/peers: | test-env
	$(TEST_BIN)/pip install --quiet --target $@ --no-deps --no-binary llama-cpp-python \
	  llama-cpp-python diskcache gguf accelerate psutil

$(KERF_CACHE)/clients/bin/llama-server: | configure
	scripts/install-clients $(KERF_CACHE)/clients

bench: everything $(KERF_CACHE)/peers $(KERF_CACHE)/clients/bin/llama-server
	PYTHONPATH=python:$(KERF_CACHE)/peers $(TEST_BIN)/python test/bench/cpu.py build/bin
	PYTHONPATH=python:$(KERF_CACHE)/peers $(TEST_BIN)/python test/bench/quantized.py build/bin
	PYTHONPATH=python $(TEST_BIN)/python test/bench/perplexity.py build/bin
	PYTHONPATH=python $(TEST_BIN)/python test/bench/exports.py build/bin
	PYTHONPATH=python:$(KERF_CACHE)/peers $(TEST_BIN)/python test/bench/states.py build/bin
	PYTHONPATH=python $(TEST_BIN)/python test/bench/compiling.py build/bin
	PYTHONPATH=python $(TEST_BIN)/python test/bench/training.py build/bin
	PYTHONPATH=python $(TEST_BIN)/python test/bench/modules.py build/bin
	PYTHONPATH=python:$(KERF_CACHE)/peers $(TEST_BIN)/python test/bench/serving.py $(KERF_CACHE)/clients/bin
	build/bin/kerf-sum-orders
	python3 test/bench/mesh.py build/bin
	python3 test/bench/predictions.py build/bin

fuzz: all
	cmake -S . -B build/fuzz -G Ninja --log-level=WARNING -DKERF_FUZZ=ON -DKERF_CUDA=OFF \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_C_COMPILER=clang-22 -DCMAKE_CXX_COMPILER=clang++-22
	cmake --build build/fuzz --target kerf-fuzz-bundle kerf-fuzz-config kerf-fuzz-safetensors
	test/fuzz/run build/bin build/fuzz/bin $(FUZZ_SECONDS)

gpu-kit: everything
	PYTHONPATH=python $(TEST_BIN)/python test/gpu/make_kit.py build

clean:
	rm -rf build
