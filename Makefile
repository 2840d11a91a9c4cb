# Each target installs what it needs into .tools/. Only abi, interop, chaos, stragglers, emulated,
# recipes and bench may need root.

export PATH := $(CURDIR)/.tools/bin:$(PATH)
export PCOORD_BUILD := $(CURDIR)/build/release
MAKEFLAGS += --no-print-directory

NEED := scripts/need.sh
CMAKE := .tools/bin/cmake
JOBS := $(shell nproc)
SIMULATE := cargo test --locked --profile simulate --lib
BUILD := $(CMAKE) --build "$(PCOORD_BUILD)" --parallel $(JOBS)

.PHONY: all configure library install cross package demo test header abi lint lint-scripts interop
.PHONY: simulate soak chaos kills stragglers emulated recipes sanitize fuzz bench clean

all: library

configure:
	@$(NEED) cmake
	@$(CMAKE) -S . -B "$(PCOORD_BUILD)" --log-level=WARNING -DCMAKE_RULE_MESSAGES=OFF \
	  -DCMAKE_TARGET_MESSAGES=OFF -DPCOORD_CARGO_TARGET_DIR="$(CURDIR)/target" >/dev/null

# The libraries and the command, in build/release/lib and build/release/bin.
library: configure
	@$(BUILD) --target pcoord_manual

PREFIX ?= /usr/local
install: library
	$(CMAKE) --install "$(PCOORD_BUILD)" --prefix "$(PREFIX)"

# This machine's processor is first, since its command writes the other's manual pages.
PROCESSORS := $(shell uname -m) $(filter-out $(shell uname -m),x86_64 aarch64)
cross:
	@set -e; for processor in $(PROCESSORS); do scripts/cross.sh $$processor; done

package: cross
	@set -e; for processor in $(PROCESSORS); do scripts/package.sh $$processor build/package; done

# Begins on 4 ranks and resumes on 3. CHECKPOINT=FILE keeps its checkpoint, or resumes one.
demo: STATE = $(or $(CHECKPOINT),build/demo.checkpoint)
demo: TRAIN = --no-labels -- build/release/bin/train --checkpoint "$(STATE)" $(if $(DATA),"$(DATA)")
demo: configure
	@$(BUILD) --target example_train
	@rm -f build/demo.checkpoint
	test -e "$(STATE)" || build/release/bin/pcoord run -n 4 $(TRAIN) --stop-after-epoch 2
	build/release/bin/pcoord run -n 3 $(TRAIN)

# Each of the two builds ends on one core, so they run together. Many cases only wait for a timeout.
test: configure
	nice -n 19 $(BUILD) & cargo test --locked --features header; tested=$$?; wait $$! && exit $$tested
	.tools/bin/ctest --test-dir "$(PCOORD_BUILD)" --parallel $$(($(JOBS) + 2)) --output-on-failure

header:
	PCOORD_UPDATE_HEADER=1 cargo test --locked --features header --test header

# Adds new functions, fields, constants and flags to the frozen baseline.
abi: configure
	@tests/interop/abi/run record

lint: lint-scripts
	cargo fmt --check
	cargo clippy --locked --all-targets --features header -- -D warnings
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo fmt --check --manifest-path benches/channel/iceoryx2/Cargo.toml
	cargo clippy --manifest-path fuzz/Cargo.toml --target-dir target --no-default-features -- -D warnings

lint-scripts:
	@$(NEED) lint
	scripts/lint.sh

# `make interop ONLY=torch` runs one folder of tests/interop; so does `make bench` for benches.
interop: configure
	@$(BUILD) --target example_train actor
	@scripts/interop.sh $(ONLY)

# SEED=N replays one run, and prints its every step.
simulate:
	SEEDS=$(or $(SEEDS),100000) $(SIMULATE) launcher::simulator -- --nocapture
	$(if $(SEED),,$(SIMULATE) the_largest_world -- --ignored)
	$(if $(SEED),,python3 tests/simulator/planted_bugs.py)

soak: configure
	@$(BUILD) --target soak
	@build/release/bin/soak $(if $(FAULTS),--faults $(FAULTS)) $(if $(SEED),--seed $(SEED)) \
	  $(if $(ONLY),--only $(ONLY))

chaos: library
	@tests/interop/gpt/chaos $(if $(SEED),--seed $(SEED))
	@tests/interop/elastic/chaos $(if $(FAULTS),--faults $(FAULTS)) $(if $(SEED),--seed $(SEED))
	@tests/interop/elastic/chaos --in-turn --faults $(or $(FAULTS),200) $(if $(SEED),--seed $(SEED))

kills: configure
	@$(BUILD) --target pcoord_manual saver
	@KILLS=$(or $(KILLS),1000) python3 tests/checkpoint/kills.py

stragglers: configure
	@RUNS=$(or $(RUNS),50) tests/interop/observe/run -k Gloo
	@RUNS=$(or $(RUNS),50) python3 tests/observe/test_slow.py -k slow_rank

emulated: package
	@tests/interop/package/emulated

recipes:
	@tests/recipes/run $(ONLY)

sanitize:
	@set -e; for sanitizer in $(or $(ONLY),address thread); do tests/sanitize/run $$sanitizer; done

# SECONDS is for each target in fuzz/targets.
fuzz:
	@$(NEED) cargo_fuzz
	@scripts/fuzz.sh $(or $(SECONDS),120) $(ONLY)

bench: library
	@rm -f build/bench/results.jsonl
	@set -e; for bench in benches/$(or $(ONLY),*)/run.py; do PYTHONPATH=benches python3 $$bench; done
	@python3 benches/summary.py

clean:
	rm -rf build target
