# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
# The tests start many interpreters, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo cluster-demo test long-test cluster-test lint install-check hosts torture soak fuzz \
	bench kafka-demo kafka-clients kafka-compat kafka-ledger kafka-bench compiled nats-server clean

demo: .venv/.core compiled
	$(BIN)/python -m demo $(FILES)

cluster-demo: .venv/.nats compiled nats-server
	$(BIN)/python -m demo --cluster $(FILES)

# Four workers pay even on two cores, since many tests wait for other processes.
test: MARKS = not long and not clients
long-test: MARKS = long
test long-test: .venv/.dev compiled nats-server
	$(BIN)/pytest -n 4 --dist worksteal -m '$(MARKS)' $(ARGS)

# On three nodes, of the oldest server and then of the newest.
cluster-test: export KVLOG_TEST_NATS_NODES = 3
cluster-test: TESTS = $(or $(ARGS),tests/nats tests/store/test_contract.py -k nats)
cluster-test: .venv/.dev compiled nats-server
	scripts/get-nats-server.sh newest
	$(BIN)/pytest $(TESTS)
	NATS_SERVER='$(CURDIR)/.tools/nats-server-newest' $(BIN)/pytest $(TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

install-check:
	PYTHON=$(PYTHON) scripts/check-install.sh

# Only this target mounts or fills file systems, and only as root.
hosts: .venv/.core nats-server
	$(BIN)/python -m tests.hosts $(ARGS)

# ARGS are the simulator's, and leave out the soak.
torture: .venv/.dev compiled
	$(BIN)/python -m tests.simulator.torture $(ARGS)
ifndef ARGS
	$(MAKE) soak
	$(MAKE) soak ARGS='--nats 1 --seconds 60'
endif

soak: .venv/.dev compiled nats-server
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: .venv/.fuzz
	$(BIN)/python -m tests.fuzz $(ARGS)

bench: .venv/.bench compiled nats-server
	$(BIN)/python -m benchmarks $(ARGS)

kafka-demo: .venv/.dev compiled
	$(BIN)/python -m demo.kafka $(FILES)

kafka-compat: .venv/.dev compiled
	$(BIN)/python -m tests.kafka.compat $(ARGS)

kafka-clients: .venv/.dev compiled
	scripts/get-kafka-clients.sh
	$(BIN)/pytest -n 4 --dist worksteal -m clients tests/kafka/clients $(ARGS)

kafka-ledger: .venv/.dev compiled
	$(BIN)/python -m tests.kafka.ledger $(ARGS)

kafka-bench: .venv/.dev compiled
	$(BIN)/python -m benchmarks.kafka $(ARGS)

# `import kvlog` would do this too, but in silence. KVLOG_COMPILE=0 runs any target uncompiled.
compiled: .venv/.core
	@$(BIN)/python -m kvlog_build

# Where there is none to be had, whatever needs it is skipped with that reason.
nats-server:
	-@[ -n "$$NATS_SERVER" ] || scripts/get-nats-server.sh

clean:
	rm -rf .venv .tools dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@ .venv/.core
