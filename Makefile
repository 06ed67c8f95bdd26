PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

CONDA ?= micromamba
CONDA_ENV ?= $(CURDIR)/.venv-conda

# The tests' tensors are small, so a process per core beats a thread per core.
PYTEST_ENV := OMP_NUM_THREADS=1 PYTEST_XDIST_AUTO_NUM_WORKERS=2

.PHONY: install demo test test-compiled lint bench

install: $(VENV)/installed

# MMEngine brings opencv-python, which shares cv2/ with the contrib build: the last one wins.
$(VENV)/installed: setup.cfg requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e ".[full,dev]"
	$(BIN)/pip install --force-reinstall --no-deps opencv-contrib-python-headless
	touch $@

demo: install
	$(BIN)/python tools/demo.py

test: install
	$(PYTEST_ENV) $(BIN)/python -m pytest -q -n auto

# The other stack: conda-forge's compiled mmcv, on torch 2.1 and NumPy 1.
$(CONDA_ENV)/installed: setup.cfg
	$(CONDA) create -y -q -p $(CONDA_ENV) -c conda-forge python=3.10 mmcv=2.1.0 mmdet=3.3.0 \
		pytorch-cpu torchvision pip 'setuptools<81'
	$(CONDA_ENV)/bin/pip install -e . pytest pytest-xdist hypothesis
	touch $@

test-compiled: $(CONDA_ENV)/installed
	$(PYTEST_ENV) $(CONDA_ENV)/bin/python -m pytest -q -n auto

# Add VOC=data/VOCdevkit to time real images.
bench: install
	$(BIN)/python -m benchmarks.speed $(if $(VOC),--data-root $(VOC))

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
