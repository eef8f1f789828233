# Every target sets up what it needs. Variables: DATA MODEL BOARD OUT PORT, and ARGS for the rest.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
STAGES := run estimate train freeze quantize compile bitstream device-test

# A variable counts only on make's command line, since PORT or DATA in the environment is
# usually meant for something else. Its text is quoted, and never expanded by make or the shell.
quote = '$(subst ','\'',$(1))'
option = $(if $(and $(filter command,$(origin $(1))),$(value $(1))),$(2)=$(call quote,$(value $(1))))
OUT_OPTION = $(call option,OUT,--out)
OPTIONS = $(call option,DATA,--data) $(call option,MODEL,--model) $(call option,BOARD,--board)
unexport DATA MODEL BOARD OUT PORT
MAKEOVERRIDES :=

.PHONY: help setup $(STAGES) flash report test lint bench docs lock
.NOTPARALLEL:

help:
	@echo 'make run     the whole pipeline; or one stage: $(filter-out run,$(STAGES))'
	@echo '             with DATA=PATH MODEL=NAME BOARD=NAME OUT=DIR PORT=PORT ARGS="--seed 1"'
	@echo 'make flash report test lint bench docs lock'

setup: $(READY)

$(READY): pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nearfab needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo 'Installing the pinned packages in $(VENV). This happens once.'
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile \
		-r requirements.txt
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation -e .
	@touch $@

$(STAGES): setup
	@$(BIN)/nearfab $@ $(OPTIONS) $(OUT_OPTION) $(call option,PORT,--port) $(ARGS)

flash report: setup
	@$(BIN)/nearfab $@ $(OUT_OPTION) $(ARGS)

test: setup
	$(BIN)/python -m pytest $(call option,PORT,--port) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m pip check

bench: setup
	$(BIN)/python -m benchmarks.firmware $(ARGS)

docs: setup
	$(BIN)/python -m nearfab.core.settings.manual > docs/settings.md

# Keeps the pins that still hold; ARGS=--upgrade moves them all.
lock: setup
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-annotate \
		--custom-compile-command 'make lock' pyproject.toml -o requirements.txt $(ARGS)
