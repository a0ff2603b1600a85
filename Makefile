PYTHON ?= python3
BIN := .venv/bin
# One more worker than cores, since many tests wait for a timer or for another process.
PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder --maxprocesses 8 -n $$(($$(nproc) + 1))
# Wide samples of faults, models, layouts and networks, and whole runs. Without them, `make test` takes about five
# minutes. The longest come first, so that no worker is left alone with one at the end.
LONG := $(addprefix tests/integration/hub/test_,cuts.py faults.py) tests/integration/run/test_packing.py \
  $(addprefix tests/e2e/test_,a_real_night.py restarts.py calibration.py real_runs.py lanes.py) \
  tests/integration/store/test_cuts.py $(addprefix tests/integration/run/test_,lines.py slimming.py fallbacks.py) \
  $(addprefix tests/integration/commands/test_,unkind_machines.py copy.py resume.py finishing.py export.py adopt.py) \
  $(addprefix tests/integration/checks/test_,sharing_a_gpu.py forward_kinds.py forward_models.py probe.py dcp_forms.py) \
  tests/integration/engine/test_batches.py tests/integration/hub/test_live_hub.py \
  $(addprefix tests/e2e/test_,resuming.py first_process.py notebook.py network.py sweeps.py on_good.py) \
  tests/integration/source/test_layouts.py tests/integration/testing

REAL := tests/real
INSTALL_S3 := micromamba create -y -p .venv/s3 -c conda-forge minio-server s5cmd
OLD := transformers==4.57.1 huggingface_hub==0.36.0 hf-xet==1.6.0 peft==0.17.1 tokenizers==0.22.1 requests urllib3 \
  charset_normalizer

.PHONY: demo test test-long test-s3 test-slurm test-systemd test-trainers lint test-old-hub test-gpu bench soak calibrate

demo: .venv/.made
	$(BIN)/ckptsync demo

test: .venv/.made
	$(BIN)/python -m compileall -q ckptsync
	$(PYTEST) $(addprefix --ignore ,$(LONG) $(REAL))

test-long: .venv/.made
	$(PYTEST) $(LONG)

lint: .venv/.made
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# What many trainers pin, laid over the installed packages, and then a real install beside it. Other tests need newer
# packages even to be imported, so only the files that have such tests are collected.
test-old-hub: .venv/.made
	$(BIN)/uv pip install -q -p .venv --compile-bytecode --target .venv/old-hub --no-deps $(OLD)
	PYTHONPATH=$(CURDIR)/.venv/old-hub $(PYTEST) -m hub $$(grep -l mark.hub -r tests --include "test_*.py")
	$(BIN)/pytest $(REAL)/test_install.py

# SERVER=seaweedfs runs the same against that one.
SERVER ?= minio
test-s3 bench soak: export PATH := $(PATH):$(CURDIR)/.venv/s3/bin
test-s3: .venv/.made
	@(command -v minio && command -v s5cmd) >/dev/null || { echo "This needs MinIO and s5cmd; run \`$(INSTALL_S3)\`."; exit 1; }
	$(PYTEST) --s3 $(SERVER) -m anywhere $$(grep -l mark.anywhere -r tests --include "test_*.py")

# These two need root, and the system packages that docs/internals/code.md lists.
test-slurm: .venv/.made
	$(BIN)/pytest $(REAL)/slurm

test-systemd: .venv/.made
	$(BIN)/pytest $(REAL)/systemd

test-trainers: .venv/.made
	$(REAL)/trainers/install.sh .venv/trainers
	$(BIN)/pytest $(REAL)/trainers

test-gpu: .venv/.made
	$(BIN)/pytest -m gpu

bench: .venv/.made
	$(BIN)/python -m benchmarks

soak: .venv/.made
	for kind in repo bucket folder s3; do for pack in "" --pack; do \
	  $(BIN)/python -m benchmarks.soak $$kind $$pack || exit; done; done

calibrate: .venv/.made
	$(BIN)/python -m benchmarks.calibration
	$(BIN)/python -m benchmarks.health

# pip installs torch, so that its own settings choose the build; uv is much quicker for the rest. The tests start
# thousands of processes, which would each compile what they import where Python may not write bytecode.
.venv/.made: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt uv torch
	$(BIN)/uv pip install -q -p .venv --compile-bytecode -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -q ckptsync
	touch $@
