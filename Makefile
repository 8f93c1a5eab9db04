PYTHON ?= python3
PEERS_PYTHON ?= python3.14
BIN := .venv/bin
READY := .venv/.installed
# uv unpacks torch's gigabytes in a third of pip's time.
INSTALL := $(BIN)/uv pip install --quiet --system-certs --python .venv --constraint constraints.txt
# It compiles nothing, as most modules are never imported. Those that are must be cached.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install test lint pytest demo train-adapters boost bench bench-classifier ablations

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(INSTALL) --editable ".[dev]"
	touch $@

test: $(READY)
	$(MAKE) --jobs 2 lint pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Each worker has one core, so further threads would only spin on the other's.
pytest: $(READY)
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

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

boost: $(READY)
	$(BIN)/python recipes/boost.py $(if $(TASK),--task $(TASK)) $(DATA_FLAG) $(ARGS)

# NGBoost needs an older pandas and Python, so the peers of boosting get an environment of their own.
.venv-peers/.installed:
	$(PEERS_PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet ngboost==0.7.1 catboost==1.2.10 mapie==1.6.0 scikit-learn==1.10.0
	touch $@

bench: $(READY) $(if $(QUICK),,$(if $(DATA),.venv-peers/.installed))
	$(INSTALL) gguf
	$(BIN)/python recipes/bench.py $(if $(QUICK),--config recipes/configs/bench-quick.yaml) $(DATA_FLAG) $(ARGS)

bench-classifier: $(READY)
	$(INSTALL) --editable ".[bench]"
	$(BIN)/python recipes/classify.py $(DATA_FLAG) $(ARGS)

ablations: $(READY)
	PYTHONPATH=recipes $(BIN)/python tests/ablations.py --config tests/ablations.yaml $(DATA_FLAG) $(ARGS)
