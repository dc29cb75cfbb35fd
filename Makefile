# Every target but device-check sets up what it needs in .venv.
# To use another torch: make test TORCH=torch==2.9.1
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv

callers_path := $(PATH)
export PATH := $(abspath $(VENV))/bin:$(PATH)
python := $(abspath $(VENV))/bin/python
cpp_files = $(shell find csrc test -name '*.cpp' -o -name '*.h')
# pip compiles no bytecode here, since few of the installed files are ever imported. Python must
# then keep what it compiles.
pip_install := $(python) -m pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test extension sim-device lint format benchmark device-check matrix sanitize leaks clean

demo: $(VENV)/.has-examples
	$(python) examples/finetune.py $(ARGS)

# The simulated device takes over its process, so its tests have one of their own.
test: $(VENV)/.has-dev
	$(MAKE) --jobs 2 --no-print-directory extension lint sim-device
	OMP_NUM_THREADS=1 $(python) -m pytest -q -n 2 --dist worksteal --sim-device
	OMP_NUM_THREADS=1 $(python) -m pytest -q -n 2 --dist worksteal

extension: $(VENV)/.has-dev
	$(python) -m torch_storage_ext info

sim-device: $(VENV)/.has-dev
	$(python) test/sim_device/_build.py

lint: $(VENV)/.has-dev
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	@clang-format --dry-run --Werror $(cpp_files)
	$(python) -m mypy

format: $(VENV)/.has-dev
	$(python) -m ruff check --fix-only .
	$(python) -m ruff format .
	clang-format -i $(cpp_files)
	$(python) scripts/write_reference.py > docs/api.md

benchmark: $(VENV)/.has-dev
	$(python) benchmarks/cpu.py $(ARGS)

# It installs nothing, and uses the caller's Python, whose torch is the one that suits the card.
device-check: PATH := $(callers_path)
device-check:
	$(PYTHON) scripts/device_check.py $(ARGS)

matrix: $(VENV)/.has-dev
	PYTHON=$(python) scripts/matrix.sh $(ARGS)

sanitize: $(VENV)/.has-dev
	PYTHON=$(python) scripts/sanitize.sh $(ARGS)

leaks: $(VENV)/.has-dev
	LEAK_CALLS=1000000 $(python) -m pytest -q -n 2 --timeout 0 -k many_calls_leak

clean:
	rm -rf $(VENV) build dist *.egg-info

# torch goes in first, so that no other package gets to choose its version. The file holds the
# requirement that was installed, and is out of date when TORCH asks for another.
ifneq ($(TORCH),$(shell cat $(VENV)/.has-torch 2>/dev/null))
.PHONY: $(VENV)/.has-torch
endif
$(VENV)/.has-torch:
	rm -f $@
	test -x $(python) || $(PYTHON) -m venv $(VENV)
	$(pip_install) '$(TORCH)'
	echo '$(TORCH)' > $@

$(VENV)/.has-%: $(VENV)/.has-torch pyproject.toml
	$(pip_install) -e '.[$*]' '$(TORCH)'
	touch $@
