PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
READY := .venv/.dev
PIP := $(BIN)/python -m pip install --quiet
EXTRAS := hf,onnx,ray,tensorboard,dev
# The shell's own Python if it has torch, or else that of .venv
GPU_PYTHON ?= $(shell python3 -c 'import torch' 2>/dev/null && echo python3 || ls $(BIN)/python 2>/dev/null || echo python3)
REPORT ?= gpu-report.md
OLDEST ?= .venv/oldest
# The kernel that hosted notebooks pin, and JupyterLab's half of ipywidgets 7
OLD_KERNEL := ipykernel==6.17.1 "jupyterlab-widgets<2"
# The models are tiny, and tests/startup makes imports quicker.
TESTING := OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)/tests/startup"

.PHONY: demo test test-slow test-install test-oldest notebooks pytest lint lab export api docs quality bench
.PHONY: gpu-check gpu-wheels

demo: .venv/.base  ## Pre-train on simulated shoppers
	$(BIN)/mltrain --out mltrain-demo

test: .venv/.dev  ## Style, types, notebooks and all but the slow tests, side by side so that no core waits
	$(MAKE) --no-print-directory --jobs 3 lint notebooks pytest MARKS="not slow"

test-slow: .venv/.dev  ## The other tests: tutorials, the browser, Ray, several processes and long fits
	$(MAKE) --no-print-directory pytest MARKS=slow

test-install:  ## Build a wheel, and use it with no extras in a new environment that is then deleted
	$(PYTHON) tools/clean_install.py

test-oldest: $(OLDEST)/.ready .venv/.dev  ## Notebooks and pytest, with every requirement at its lower bound
	MLTRAIN_OTHER_PYTHON=$(abspath $(BIN)/python) \
	$(MAKE) --no-print-directory --jobs 2 --keep-going notebooks pytest BIN=$(OLDEST)/bin READY=$<

gpu-check:  ## The GPU tests and a race against Trainer, with the Python that is there; installs nothing
	$(GPU_PYTHON) tools/gpu_check.py $(REPORT)

gpu-wheels:  ## Gather the small packages that gpu-check needs on a machine with no network
	$(PYTHON) tools/gpu_wheels.py

notebooks: $(READY)
	$(TESTING) $(BIN)/nbdev-test --n-workers 2 --skip-folder-re tutorials  # pytest runs those

pytest: $(READY)
	$(BIN)/python -m compileall -q mltrain  # once, for the many processes that the tests start
	$(TESTING) $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "$(MARKS)"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lab: .venv/.dev  ## Open the tutorials
	$(BIN)/jupyter lab nbs/tutorials $(if $(filter 0,$(shell id -u)),--allow-root)

export: .venv/.dev  ## Write mltrain/ from the notebooks
	$(BIN)/ruff format .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

api: .venv/.dev  ## Write tests/public_api.txt, the list of what is public
	$(BIN)/python tests/public_api.py

docs: .venv/.dev  ## Build the site in _docs/; needs Quarto, or micromamba to fetch it
	command -v quarto || test -d .venv/quarto || micromamba create -qy -p .venv/quarto -c conda-forge quarto
	$(if $(shell command -v quarto),,micromamba run -p .venv/quarto) $(BIN)/python tools/build_site.py

quality: .venv/.dev  ## Real data against baselines; set MLTRAIN_DATA
	$(BIN)/python benchmarks/quality.py

bench: .venv/.dev  ## Speed and memory against peers; set MLTRAIN_DATA
	$(BIN)/python benchmarks/speed.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: settings.ini setup.py | $(BIN)/python
	@echo "Installing mltrain into .venv. The first time, this takes a few minutes."
	$(PIP) -e .
	touch $@

.venv/.dev: .venv/.base
	$(PIP) -e ".[$(EXTRAS)]"
	touch $@

# pandas 2.2.2 is the first 2.2 that installs beside numpy 2.
$(OLDEST)/.ready: settings.ini setup.py
	$(PYTHON) -m venv --clear $(OLDEST)
	grep -v ^dev_ settings.ini | grep -oE '[^ ]+>=[0-9.]+' | sed 's/>=/==/; s/^pandas==2.2$$/&.2/' > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/pip install --quiet -r $(OLDEST)/bounds.txt $(OLD_KERNEL) -e ".[$(EXTRAS)]"
	touch $@
