# Every target sets up what it needs: a virtual environment, the pinned torch and the build.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
CXX_FILES = $(shell git ls-files '*.c' '*.cpp' '*.h')

.PHONY: build demo test lint format uncut architectures mutations modes releases training vllm acceptance benchmark costs asan ubsan tsan versions install-matrix

$(VENV)/requirements.stamp: requirements-dev.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -r $<
	touch $@

$(VENV)/install.stamp: $(VENV)/requirements.stamp pyproject.toml setup.py
	$(VENV)/bin/python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

# With bytecode, which Python may be forbidden to write, for the hundreds of processes of the tests.
build: $(VENV)/install.stamp
	$(VENV)/bin/python setup.py --quiet build_ext --inplace
	$(VENV)/bin/python -m compileall -q -x /cli/templates/ devicehub plugins/*/devicehub_* tests

demo: build
	$(VENV)/bin/python examples/demo.py

# Huawei's own wheel, the emulator's witness. Only the checks against it put it on the path.
.witness: | $(VENV)/requirements.stamp
	$(VENV)/bin/python -m pip install --quiet --no-deps --target $@.partial torch-npu==2.13.0
	mv $@.partial $@

# By default the files with the fewest tests come last, and those are the slowest.
test: build | .witness
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 30

# Too long for CI, which runs a part of each.
uncut: build | .witness
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest --everything --numprocesses 2 --dist loadfile \
	  tests/authoring/test_opencl.py tests/authoring/test_scaffold.py tests/suite/test_bundled.py \
	  tests/faults/test_processes.py tests/parity/test_sound_devices.py

architectures: build
	$(VENV)/bin/python tests/architectures/sweep.py
	$(VENV)/bin/python tests/architectures/sweep.py --compile

mutations: build
	OMP_NUM_THREADS=1 $(VENV)/bin/python tests/mutation/measure.py

modes: build
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest --everything tests/modes tests/compiler tests/fusion

releases: build | .witness
	for release in 8.5 9.0; do \
	  export DEVICEHUB_EMULATOR=order=late,cann=$$release OMP_NUM_THREADS=1; \
	  $(VENV)/bin/devicehub test -d npu --quiet && \
	  $(VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile \
	    tests/models tests/architectures tests/ecosystem tests/witness tests/npu/limits || exit; \
	done

build/training: tests/training/requirements.txt | $(VENV)/requirements.stamp
	rm -rf $@
	$(VENV)/bin/python -m pip install --quiet --no-deps --no-build-isolation --target $@ -r $<

training: build build/training | .witness
	PYTHONPATH=$(abspath build/training) $(VENV)/bin/python -m pytest --capture no tests/training/check.py

# The check itself runs under `emulate` too, without which that environment's torchvision fails.
vllm: build | .witness
	$(VENV)/bin/python tests/vllm/recipe.py build/vllm
	$(VENV)/bin/devicehub emulate -- build/vllm/bin/python -m pytest --verbose tests/vllm/check*.py

acceptance: build
	$(VENV)/bin/python tests/acceptance.py $(or $(DIR),$(error Give DIR, a folder of torch_npu test programs))

lint: $(VENV)/requirements.stamp
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	@$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/requirements.stamp
	$(VENV)/bin/ruff check --fix-only --quiet
	$(VENV)/bin/ruff format --quiet
	@$(VENV)/bin/clang-format -i $(CXX_FILES)

benchmark: build | .witness
	$(VENV)/bin/python -m benchmarks

costs: build
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m benchmarks.costs $(OPS)

# One build serves both.
asan ubsan: build | .witness
	$(VENV)/bin/python tests/sanitize.py address

tsan: build
	$(VENV)/bin/python tests/sanitize.py thread

install-matrix: $(VENV)/requirements.stamp
	$(VENV)/bin/python -m pip install --quiet uv
	$(VENV)/bin/python tests/install/matrix.py

versions: $(VENV)/requirements.stamp
	$(VENV)/bin/python tests/versions.py
