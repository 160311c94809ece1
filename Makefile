# Every target sets up what it needs. ARGS adds flags: make train ARGS="--env FlappyBird-v0"
VENV ?= .venv
BIN = $(VENV)/bin
# The Python of .python-version if the machine has it, else any from 3.14 on. `make PYTHON=python3.15` names one.
# pyenv's shims obey that file and fail if its version is absent, so the other names are tried outside the checkout.
PRINT_PATH = -c 'import sys; sys.exit() if sys.version_info < (3, 14) else print(sys._base_executable)'
FIND_PYTHON = $(if $(PYTHON),$(PYTHON) $(PRINT_PATH),{ python$$(cat .python-version) $(PRINT_PATH); \
	cd /; for name in python3 python3.15 python; do $$name $(PRINT_PATH); done; } 2>/dev/null) | head -n 1
# A finished environment keeps its Python. Any other is recreated, since venv would leave the old links in place.
CREATE = test -e $(@D)/installed -a -e $(@D)/bin/python || { python=$$($(FIND_PYTHON)); \
	test -n "$$python" || { echo "make needs Python 3.14 or later. Name one: make PYTHON=python3.14" >&2; exit 1; }; \
	rm -f $(@D)/bin/python $(@D)/bin/python3 && "$$python" -m venv $(@D); }
# Most installed modules are never imported, so Python byte-compiles the others on first use.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt

.PHONY: train play test lint docs benchmarks race

train: $(VENV)/installed
	$(BIN)/python -m sb3_lab.train --algo dqn --env Labyrinth-v0 $(ARGS)

play: $(VENV)/installed
	$(BIN)/python -m sb3_lab.play $(ARGS)

test: $(VENV)/installed-for-tests
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -rfEs $(ARGS)

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-for-tests
	$(BIN)/jupytext --quiet --to notebook --update docs/tutorial/*.md
	PATH="$(abspath $(BIN)):$$PATH" zensical build --strict --clean

benchmarks: $(VENV)/installed-for-tests .venv-peers/installed .venv-flappy/installed
	$(BIN)/python -m benchmarks $(ARGS)

race: $(VENV)/installed-for-tests .venv-peers/installed
	$(BIN)/python -m benchmarks.time_to_score $(ARGS)

$(VENV)/installed: pyproject.toml constraints.txt
	@$(CREATE)
	$(BIN)/python $(INSTALL) --editable .
	touch $@

# RL Zoo is installed only for its YAML files, which a test reads.
$(VENV)/installed-for-tests: pyproject.toml constraints.txt
	@$(CREATE)
	$(BIN)/python $(INSTALL) --editable ".[test]"
	$(BIN)/python $(INSTALL) --no-deps rl_zoo3
	$(BIN)/python $(INSTALL) "gymnasium[box2d]" || echo "Box2D did not compile (it needs swig), so its tests will skip."
	touch $(VENV)/installed $@

.venv-peers/installed: constraints.txt
	@$(CREATE)
	$(@D)/bin/python $(INSTALL) --editable ".[box2d]" sbx-rl rl_zoo3 pandas cpprb
	touch $@

# flappy-bird-gymnasium needs pygame, which would overwrite pygame-ce.
.venv-flappy/installed: constraints.txt
	@$(CREATE)
	$(@D)/bin/python $(INSTALL) flappy-bird-gymnasium
	touch $@
