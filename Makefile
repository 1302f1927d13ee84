PYTHON ?= python3
# TensorFlow 2.15 needs Python 3.10 or 3.11.
OLDEST_PYTHON ?= $(PYTHON)
# LeRobot needs Python 3.12 or later, and FFmpeg's libraries for its own decoder.
LEROBOT_BASE ?= $(PYTHON)
OLDEST := "tensorflow==2.15.*" "tensorflow-datasets==4.9.2" "pyarrow<26"

BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard dlimp/_native/csrc/*)

export NO_GCE_CHECK := true
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo test test-quick test-all test-oldest test-lerobot lint docs bench

demo: .venv/ready
	$(BIN)/dlimp demo $(DATASET)
	$(BIN)/python examples/train_jax.py $(DATASET)

test: .venv/ready
	$(BIN)/pytest -n 2 --dist loadfile

test-quick: .venv/ready
	$(BIN)/pytest -n 2 --dist loadfile @tests/quick.txt

test-all: .venv/ready
	DLIMP_TEST_LONG=1 $(BIN)/pytest -n 2 --dist loadfile -m ""

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest -n 2 --dist loadfile

test-lerobot: .venv-lerobot/ready
	.venv-lerobot/bin/pytest --noconftest tests/with_lerobot.py

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/ready
	$(BIN)/mkdocs build

bench: .venv/ready
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/run.py "$(or $(PHOTOS),$(error set PHOTOS to a folder of JPEG files))"
	$(BIN)/python benchmarks/weights.py
	$(BIN)/python benchmarks/starting.py $(if $(BESIDE),--beside "$(BESIDE)")
	$(BIN)/python benchmarks/bucket_tables.py "$(PHOTOS)" --cache $(if $(LEROBOT),--lerobot "$(LEROBOT)")
	$(if $(LEROBOT),$(BIN)/python benchmarks/loader.py "$(LEROBOT)")
	$(if $(LEROBOT),$(BIN)/python benchmarks/video.py "$(LEROBOT)" "$(LEROBOT_PYTHON)")
	$(if $(LEROBOT),$(BIN)/python benchmarks/lerobot_writing.py "$(LEROBOT)" "$(LEROBOT_PYTHON)")

# One test runs on the PyAV that LeRobot pins.
.venv/ready: $(BUILD_INPUTS)
	$(PYTHON) -m venv --upgrade-deps .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/pyav15 "av==15.*"
	touch $@

.venv-oldest/ready: $(BUILD_INPUTS)
	$(OLDEST_PYTHON) -m venv --upgrade-deps .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable ".[dev]" $(OLDEST)
	touch $@

.venv-lerobot/ready: $(BUILD_INPUTS)
	$(LEROBOT_BASE) -m venv --upgrade-deps .venv-lerobot
	.venv-lerobot/bin/pip install --quiet "lerobot[training,diffusion]==0.6.1" pytest
	.venv-lerobot/bin/python scripts/install_without_tensorflow.py --editable lerobot hub hdf5
	touch $@
