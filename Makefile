VENV := target/tools/venv
PYTEST := $(VENV)/bin/pytest -q -n 2
GIT_TOOLS := target/tools/git/.installed
INTEROP_TOOLS := target/tools/.installed
TOOLCHAINS := target/tools/toolchains/.installed
CARGO_FUZZ := target/tools/fuzz/bin/cargo-fuzz
NODE_EXAMPLE := examples/node/node_modules/.installed
# What the committed component was built from, so that a stale one is noticed without a wasm toolchain.
SOURCES_DIGEST := find guest/Cargo.toml guest/build-component guest/src host/project/src/secrets/names.txt wit -type f | LC_ALL=C sort | xargs sha256sum | sha256sum

.PHONY: build demo test faults interop vm bench lint component check-component check-install fuzz conformance-live

build:
	cargo build --locked

demo: build
	examples/demo target/debug/run-agent

test: $(VENV)/.installed $(GIT_TOOLS)
	@$(SOURCES_DIGEST) | cmp -s - host/component/sources.sha256 || { echo "The component is stale: run \`make component\`"; exit 1; }
	cargo test --locked --workspace --exclude run-agent-temporal
	$(PYTEST) tests/cli tests/faults

faults: $(VENV)/.installed
	cargo build --locked --release
	FAULT_SAMPLE=all RUN_AGENT_BIN=$(CURDIR)/target/release/run-agent $(PYTEST) tests/faults

interop: $(INTEROP_TOOLS) $(TOOLCHAINS) $(NODE_EXAMPLE)
	cargo build --locked --features temporal
	$(PYTEST) tests/interop

vm: build
	tests/vm/run

bench: $(INTEROP_TOOLS)
	cargo build --locked --release
	cargo bench --locked --bench library
	cd tests && RUN_AGENT_BIN=$(CURDIR)/target/release/run-agent ../$(VENV)/bin/python -m bench $(CASES)

lint: $(VENV)/.linters $(NODE_EXAMPLE)
	cargo fmt --version && cargo clippy --version || rustup component add rustfmt clippy
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy --strict --cache-dir target/mypy examples/python host/runner/src/turn/relay.py
	npm --prefix examples/node run check

component:
	guest/build-component host/component
	$(SOURCES_DIGEST) > host/component/sources.sha256

check-component:
	guest/build-component target/rebuilt
	for file in target/rebuilt/*.wasm; do cmp $$file host/component/$${file##*/} || exit; done

check-install:
	tests/install/check

fuzz: $(CARGO_FUZZ)
	mkdir -p target/fuzz/corpus
	cp tests/fuzz/cargo-fuzz.toml target/fuzz/Cargo.toml
	cp Cargo.lock target/fuzz
	FUZZ_CORPUS=target/fuzz/corpus $(CARGO_FUZZ) run --fuzz-dir target/fuzz --sanitizer none parsers \
		target/fuzz/corpus -- -max_total_time=$(or $(SECONDS),180) -artifact_prefix=target/fuzz/

conformance-live:
	cargo test --locked --test library -- --ignored fly_live

$(VENV)/.installed: tests/requirements.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -r $<
	touch $@

# mypy needs the example's libraries.
$(VENV)/.linters: tests/requirements-lint.txt examples/python/requirements.txt $(VENV)/.installed
	$(VENV)/bin/pip install --quiet -r $<
	touch $@

$(CARGO_FUZZ):
	cargo install --locked --debug --root target/tools/fuzz cargo-fuzz@0.13.2

$(GIT_TOOLS): tests/install-git-tools
	$<
	touch $@

$(TOOLCHAINS): tests/interop/install-toolchains
	$<
	touch $@

$(NODE_EXAMPLE): examples/node/package.json
	npm install --prefix examples/node --no-fund --no-audit
	touch $@

$(INTEROP_TOOLS): tests/interop/install tests/interop/make_gguf.py tests/interop/requirements.txt examples/python/requirements.txt $(VENV)/.installed
	$<
	touch $@
