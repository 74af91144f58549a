PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
UV := $(BIN)/uv
INSTALLED := $(VENV)/.installed
GPU_LIBRARIES := $(VENV)/gpu

.PHONY: install demo test test-gpu-install lint lock

install: $(INSTALLED)

$(UV):
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(INSTALLED): pyproject.toml requirements.lock | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode \
	  --constraint requirements.lock --editable '.[dev,tasks,ray,clearml]'
	touch $@

# Smaller budgets than the defaults keep the demo within ten minutes on two cores.
demo: $(INSTALLED)
	$(BIN)/ovbench compress HuggingFaceTB/SmolLM2-135M --recipe fp32,w8a8,w8a8-sparse70 --set calibration.samples=16
	$(BIN)/ovbench run models/smollm2-135m --eval --context 128 --windows 2 --seconds 0
	$(BIN)/ovbench report results --output results/report.html

# The tests start hundreds of processes, which would each compile the package where writing bytecode is off.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q ovbench
	$(BIN)/python -m pytest -n 2 --dist worksteal

# A GPU machine has the newest transformers, and no OpenVINO. This folder puts both in front of the environment.
$(GPU_LIBRARIES): requirements-gpu.txt | $(UV)
	rm -rf $@
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --target $@ transformers
	for name in openvino nncf optimum; do echo "raise ModuleNotFoundError(name='$$name')" > $@/$$name.py; done

test-gpu-install: $(INSTALLED) $(GPU_LIBRARIES)
	PYTHONPATH=$(abspath $(GPU_LIBRARIES)) $(BIN)/python -m pytest -p no:cacheprovider tests/bench/test_torch.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run -Werror ovbench/kernels/csrc/* tests/kernels/*.cpp
	$(BIN)/mypy
	$(BIN)/lint-imports

# Records the versions in .venv. Run it after upgrading there, once the tests pass.
lock:
	echo '# The tested versions. `make lock` writes this file.' > requirements.lock
	$(UV) pip freeze --python $(BIN)/python --exclude-editable | grep -Ev '^(uv|pip)==' >> requirements.lock
