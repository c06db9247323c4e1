# Needs only make and a Python 3 with pip or venv: uv fetches the rest, Python 3.12 included.
UV := $(or $(shell command -v uv),$(CURDIR)/.tools/bin/uv)
BIN := .venv/bin
INSTALL := "$(UV)" pip install --quiet --python .venv --constraints constraints.txt --editable .

.PHONY: demo test lint uv

demo: .venv/.package
	$(BIN)/bayes-forecast demo --out demo --overwrite

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# From another folder, where pyenv does not insist on the Python in .python-version.
uv:
	@test -x "$(UV)" || { echo "Installing uv into .tools/"; cd / && \
	  { python3 -m pip install --quiet --target "$(CURDIR)/.tools" uv || \
	    { python3 -m venv "$(CURDIR)/.tools" && "$(CURDIR)/.tools/bin/pip" install --quiet uv; }; }; } || \
	  { echo "This Python has neither pip nor venv. Install either, or uv itself."; exit 1; }

.venv/pyvenv.cfg: | uv
	"$(UV)" venv --quiet .venv

.venv/.package: pyproject.toml constraints.txt .venv/pyvenv.cfg | uv
	@echo "Installing bayes-forecast into .venv/ (about a minute)"
	$(INSTALL)
	@touch $@

.venv/.dev: .venv/.package | uv
	$(INSTALL) --group dev
	@touch $@
