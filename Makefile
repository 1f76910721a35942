PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo quick test coverage lint gpu-check

install: .venv/.requirements

.venv/.requirements: requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

.venv/.requirements-dev: requirements-dev.txt .venv/.requirements
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@

# One process per GPU, or two on the CPU.
PROCESSES ?= $(shell $(BIN)/python -c "import torch; print(torch.cuda.device_count() or 2)")

demo: .venv/.requirements
	$(BIN)/torchrun --standalone --nproc_per_node=$(PROCESSES) train_supernet.py
	$(BIN)/python search_ga.py --max-macs 50%
	$(BIN)/python prune.py channels --init runs/search_ga/latest --max-macs 50% --width-multiple 8
	$(BIN)/python profile_model.py runs/train_supernet/latest runs/search_ga/latest runs/prune/latest \
		--names supernet searched pruned --dataset sample --batch-size 64 --export int8
	$(BIN)/python search_ga.py --supernet runs/train_supernet/latest --max-drop 2 --evaluations 12

lint: .venv/.requirements-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

PYTEST := -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# The files whose tests take a few seconds each.
QUICK := allocation augment cli data detector extensions face_labels folders label_formats layout \
	loop optim refit rewiring run table weights

quick: .venv/.requirements-dev
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) $(QUICK:%=tests/test_%.py)

test: .venv/.requirements-dev
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

coverage: .venv/.requirements-dev
	OMP_NUM_THREADS=1 $(BIN)/coverage run $(PYTEST)
	$(BIN)/coverage combine -q
	$(BIN)/coverage report --skip-covered

gpu-check: .venv/.requirements-dev
	$(BIN)/python benchmarks/gpu_check.py
