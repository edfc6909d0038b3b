# Each target installs what it needs into $(VENV). ARGS goes to the program that it runs:
#     make bench ARGS="resnet50 --rounds 15"

PYTHON ?= python3
VENV ?= .venv
MODELS ?= models
PHOTO ?= examples/coffee.jpg
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

LOWEST := $(VENV)/lowest
# Between them, these use every dependency.
LOWEST_TESTS := tests/cli tests/images tests/batch/test_cluster.py tests/formats/test_loading.py \
	tests/formats/onnx/operators/test_casts.py tests/formats/tflite/test_options.py \
	tests/formats/openvino/test_models.py tests/backends/opencl tests/backends/openvino \
	tests/backends/halide/test_schedule_file.py tests/backends/cuda/test_host_code.py \
	tests/generate/test_text.py tests/generate/test_audio.py tests/formats/onnx/operators/test_text.py

.PHONY: help demo detect demo-web test test-slow test-lowest test-arm lint bench startup agreement
.NOTPARALLEL:  # Two installers must not write to one environment.

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.* ## \(.*\)/make \1: \2/p' Makefile

demo: $(VENV)/has-demo ## Build ResNet-18 from its weights, and classify a photo
	$(BIN)/python examples/classify.py $(ARGS)

demo-web: $(VENV)/has-demo $(VENV)/has-export ## Export MobileNetV2, and serve a page that runs it
	$(BIN)/python examples/web/build.py build/web
	$(BIN)/python -m http.server --bind 127.0.0.1 --directory build/web $(ARGS)

detect: $(VENV)/has-demo ## Build DETR from its weights, and draw what it finds in a photo
	test -f $(MODELS)/detr/model.onnx || $(BIN)/python examples/build_detr.py $(MODELS)/detr
	$(BIN)/lamella run $(MODELS)/detr/model.onnx "$(PHOTO)" --threshold 0.9 --draw found.jpg $(ARGS)

test: $(VENV)/has-test ## Run the quick tests
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/has-test ## Run the slow tests, some of which download packages and weights
	$(PYTEST) -m slow $(ARGS)

test-lowest: $(VENV)/has-lowest ## Run some tests on the lowest versions that pyproject.toml allows
	$(patsubst $(VENV)/%,$(LOWEST)/%,$(PYTEST)) $(LOWEST_TESTS) $(ARGS)

test-arm: $(VENV)/created ## Run the smoke test on an AArch64 Python under qemu (needs Debian)
	scripts/emulate_aarch64.sh $(BIN)/python $(VENV)/aarch64

lint: $(VENV)/has-dev ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench ## Build the models, and time Lamella against other engines
	$(BIN)/python -m benchmarks --models "$(MODELS)" $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.gpu --if-present)

startup: $(VENV)/has-bench ## Time new processes up to their first result, and batch jobs
	$(BIN)/python -m benchmarks.startup --models "$(MODELS)" $(ARGS)
	$(BIN)/python -m benchmarks.throughput --models "$(MODELS)"

agreement: $(VENV)/has-bench ## Compare every fp32 model's outputs with onnxruntime's
	$(BIN)/python -m benchmarks.agreement --models "$(MODELS)" $(ARGS)

# A file that records that one of the extras in pyproject.toml is installed.
$(VENV)/has-%: pyproject.toml | $(VENV)/created
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

# pip cannot choose the lowest versions, so uv fills this environment.
$(VENV)/has-lowest: pyproject.toml | $(VENV)/created
	$(BIN)/python -m pip install --quiet --disable-pip-version-check "uv>=0.9"
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--only-binary :all: --requirements pyproject.toml --extra test
	$(BIN)/uv pip install --quiet --python $(LOWEST) --no-deps --editable .
	@touch $@

$(VENV)/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "Lamella needs Python 3.11 or later: try make PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	@touch $@
