PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install test demo train-adapters bench

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

# Trains only if adapters/mutation is not there yet.
demo: $(READY)
	test -f adapters/mutation/ensemble.json || $(BIN)/python recipes/train.py --config recipes/configs/mutation.yaml
	$(BIN)/python recipes/eval.py --ensemble adapters/mutation --limit 100 --steps "[5, 15, 30]"

CONFIG = recipes/configs/$(TASK)$(if $(PRESET),-$(PRESET)).yaml
DATA_FLAG = $(if $(DATA),--data "$(DATA)")

ifneq ($(filter train-adapters,$(MAKECMDGOALS)),)
ifeq ($(wildcard $(CONFIG)),)
$(error Usage: make train-adapters TASK=mutation|arithmetic|squad [DATA=folder] [PRESET=paper] [OUT=folder] [OVERWRITE=1])
endif
endif

train-adapters: $(READY)
	$(BIN)/python recipes/train.py --config $(CONFIG) $(DATA_FLAG) $(if $(OUT),--out "$(OUT)") $(if $(filter 1,$(OVERWRITE)),--overwrite true) $(ARGS)

bench: $(READY)
	$(BIN)/python recipes/bench.py $(DATA_FLAG) $(ARGS)
