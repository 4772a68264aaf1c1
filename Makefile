PYTHON ?= python3
BIN := .venv/bin
UV := $(CURDIR)/.uv/bin/uv
UV_INSTALL := "$(UV)" pip install --quiet --python $(BIN)/python --constraints constraints.txt --compile-bytecode
ENVIRONMENT_FILES := .python-version pyproject.toml constraints.txt

.PHONY: demo install test test-long test-release lint docs campaign constraints

demo: .venv/installed
	$(BIN)/spits demo

install: .venv/installed-dev

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'not long and not release'

test-long: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'long and not release'

test-release: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m release

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/cfn-lint --include-checks I3042 -- infra/spits_infra/aws/templates/*.yaml
	shellcheck infra/spits_infra/aws/templates/boot.sh .ci/run .ci/wheel

docs: .venv/installed-dev
	$(BIN)/python .ci/generate_command_reference.py >docs/reference/commands.md
	$(BIN)/zensical build --clean --strict

campaign: .venv/installed-dev
	$(BIN)/python -m tests.simulation.fuzz 100000

constraints: .uv/bin/uv
	head -n 1 constraints.txt >constraints.new
	"$(UV)" pip compile --quiet --universal --all-extras --no-annotate --no-header pyproject.toml >>constraints.new
	mv constraints.new constraints.txt

# $(PYTHON) starts outside the checkout, where a pyenv shim does not require the version in
# .python-version. Debian's python3 may have pip but no venv support, or the reverse.
.uv/bin/uv:
	cd / && { $(PYTHON) -m pip install --quiet --upgrade --target "$(CURDIR)/.uv" uv \
	  || { $(PYTHON) -m venv "$(CURDIR)/.uv" && "$(CURDIR)/.uv/bin/pip" install --quiet uv; }; }

# uv finds the interpreter that .python-version names, or downloads it.
.venv/pyvenv.cfg: .python-version | .uv/bin/uv
	"$(UV)" venv --quiet --clear .venv

.venv/installed: .venv/pyvenv.cfg $(ENVIRONMENT_FILES) | .uv/bin/uv
	$(UV_INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/pyvenv.cfg $(ENVIRONMENT_FILES) | .uv/bin/uv
	$(UV_INSTALL) --editable '.[dev]'
	touch $@ .venv/installed
