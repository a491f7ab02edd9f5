# Every target makes the virtual environment first, if it is missing or out of date.
MAKEFLAGS += --no-print-directory
PYTHON ?= python3
DEVICE ?= cuda
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find ops -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUILD_FILES := $(shell find ops -name CMakeLists.txt)
# The editable install lists every module, so it is renewed when that list changes.
MODULES := $(shell find weightsvc api -name '*.py' | sort | cksum | cut -d ' ' -f 1)
INSTALLED := $(VENV)/.installed-$(MODULES)

.PHONY: demo test check format install install-test oldest-test image-test examples slow-test kernel-check gpu-check gpu-build openapi constraints clean

demo: $(INSTALLED)
	$(BIN)/weightsvc demo

# Tests often wait for a server or a disk, so three processes keep even two cores busier than two would.
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(NATIVE)

install: $(INSTALLED)

install-test: $(INSTALLED) build/frameworks
	PATH="$(abspath $(BIN)):$$PATH" bash .ci/installs

oldest-test: $(INSTALLED)
	PATH="$(abspath $(BIN)):$$PATH" bash .ci/oldest-tensorflow

image-test: $(INSTALLED)
	PATH="$(abspath $(BIN)):$$PATH" bash .ci/image-test

# The scripts in examples/ and the snippets in the docs.
examples: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m manual $(ARGS)

# Downloads small models, and the other frameworks, which are kept out of the virtual environment.
slow-test: $(INSTALLED) build/frameworks
	PYTHONPATH=$(abspath build/frameworks) $(BIN)/pytest --numprocesses 3 -m slow $(ARGS)

build/frameworks: | $(VENV)/.dependencies
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --target $@ \
	  torch==2.13.0 transformers==5.27.1 jax==0.10.2 flax==0.12.8 orbax-checkpoint==0.12.13 gguf==0.19.0 \
	  torch_geometric==2.8.1 accelerate==1.16.0 diffusers==0.44.0 lightning==2.6.6 peft==0.22.0 \
	  sentence-transformers==6.3.0
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --target $@/older \
	  torch_geometric==2.7.0 huggingface_hub==0.36.2

# The CPU kernels, and the CUDA kernels on an emulated GPU, under ASan and UBSan.
kernel-check: $(VENV)/.dependencies
	$(BIN)/cmake -S ops -B build/sanitized -DWEIGHTSVC_CUDA=OFF --log-level=WARNING \
	  -DCMAKE_CXX_FLAGS='-O1 -g -Werror -fsanitize=address,undefined -fno-sanitize-recover=all'
	$(BIN)/cmake --build build/sanitized --parallel 4 --target host_check
	build/sanitized/check/host_check

# It needs only CMake, nvcc, and a PYTHON with NumPy and PyTorch. With DEVICE=cpu it needs no card.
gpu-check: gpu-build
	$(if $(filter cpu,$(DEVICE)),,build/gpu/weightsvc_self_test 0)
	PYTHONPATH=build/gpu/site:examples:$$PYTHONPATH $(PYTHON) ops/check/gpu_check.py --device $(DEVICE)

gpu-build: export PATH := $(PATH):$(abspath $(BIN))
gpu-build:
	env cmake -S ops -B build/gpu -DWEIGHTSVC_CUDA=ON -DWEIGHTSVC_TENSORFLOW=OFF -DCMAKE_BUILD_TYPE=Release \
	  --log-level=WARNING
	env cmake --build build/gpu --parallel $$(nproc)
	rm -rf build/gpu/site && mkdir build/gpu/site && cp -r weightsvc build/gpu/site
	env cmake --install build/gpu --prefix build/gpu/site

openapi: $(INSTALLED)
	registry=$$(mktemp -d) && WEIGHTSVC_REGISTRY=$$registry $(BIN)/python -c \
	  'import json, weightsvc_api; print(json.dumps(weightsvc_api.create_app().openapi(), indent=1))' \
	  > api/openapi.json && rm -r $$registry

constraints: $(INSTALLED)
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
	  --no-annotate --no-header --quiet --output-file constraints.txt $(ARGS)

clean:
	rm -rf $(VENV) build dist

$(VENV)/.dependencies: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "weightsvc needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt \
	  --compile-bytecode --requirement pyproject.toml --extra dev
	touch $@

$(INSTALLED): $(VENV)/.dependencies $(NATIVE) $(BUILD_FILES)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps \
	  --no-build-isolation --reinstall --config-setting build-dir=build/editable --editable .
	rm -f $(VENV)/.installed-*
	touch $@
