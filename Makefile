PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt
# Only the plugins in use: pytest would also load, and rewrite, every package that ships one.
# Many tests wait for a server or a lease, so there is one more of them at a time than two cores would suggest.
PYTEST := $(BIN)/pytest --disable-plugin-autoload -p asyncio -p timeout -p xdist -p hypothesispytest \
	--numprocesses 3 --dist loadfile

.PHONY: demo quick test chaos bench lint pins bytecode

demo: .venv/demo.stamp
	$(BIN)/python examples/support_desk/demo.py

# The tests that need no server, browser or downloaded model.
quick: .venv/dev.stamp bytecode
	$(PYTEST) --quick $(ARGS)

test: .venv/dev.stamp bytecode
	$(PYTEST) $(ARGS)

chaos: .venv/dev.stamp
	$(BIN)/python -m tests.chaos --faults 200
	$(BIN)/python -m tests.chaos.crowd --faults 1000
	$(BIN)/python -m tests.chaos.due --count 1000

bench: .venv/dev.stamp bytecode .services/peer/stamp .services/turn-peers/stamp
	$(BIN)/python -m benchmarks.turn --peers .services/turn-peers/bin/python; turn=$$?; \
	$(BIN)/python -m benchmarks.speed --peer .services/peer/bin/python $(ARGS) && exit $$turn

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pins: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --group dev \
		--no-header --no-annotate --output-file constraints.txt pyproject.toml

# As an installed package has it. Tests and benchmarks start many processes, which may not write their own.
bytecode: .venv/dev.stamp
	$(BIN)/python -m compileall -q src

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Plait needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'uv==0.13.15'

.venv/demo.stamp: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[local]'
	@touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[all]' --group dev
	@touch $@

.services/peer/stamp: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) 'trpc-agent-py[graph]==1.2.0' aiosqlite greenlet
	@touch $@

.services/turn-peers/stamp: benchmarks/turn_peers.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) --requirement $<
	@touch $@
