# Every target sets up what it needs in .venv. Pass options as ARGS, such as `make demo ARGS=--json`.
PYTHON ?= python3
BIN := .venv/bin
VLLM_NEWEST := 0.36.0
VLLM_PREVIOUS := 0.35.0

.PHONY: demo test test-gpu test-rdma test-libfabric test-vllm bench-vllm lint docs bench servers

# The demo installs only what it needs. When other targets are named too it shares their install,
# so that `make --jobs` never runs two at once. So it does for a store's URL, which needs a client.
demo: $(if $(filter-out demo,$(MAKECMDGOALS))$(findstring ://,$(ARGS)),.venv/installed,.venv/installed-demo)
	@PYTHONDONTWRITEBYTECODE= $(BIN)/akv demo $(ARGS)

# Many tests wait, so three share two cores, and torch's idle threads must not spin on them.
# They start many processes, so bytecode is kept.
test: .venv/compiled
	OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= \
		$(BIN)/pytest --numprocesses 3 --maxschedchunk 2 -rfEs $(ARGS)

# A GPU is looked for first, since installing takes minutes.
test-gpu:
	@nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU' || \
		{ echo "make test-gpu needs an NVIDIA GPU, and nvidia-smi lists none. Use make test." >&2; exit 1; }
	@$(MAKE) --no-print-directory .venv/installed-cuda
	$(BIN)/pytest --device cuda --numprocesses 2 --dist worksteal -rfEs $(ARGS)
	$(BIN)/python -m tests.chaos --device cuda
	$(BIN)/akv qualify --device cuda
	$(BIN)/akv bench --device cuda

# On this host's RDMA ports if it has any, and otherwise in an emulated guest.
test-rdma: .venv/compiled
	OMP_WAIT_POLICY=passive $(BIN)/python -m tests.rdma $(ARGS)

# NIXL's libfabric back end, over libfabric's TCP provider. This needs micromamba and a C compiler.
test-libfabric: .venv/compiled .libfabric/plug-in
	OMP_WAIT_POLICY=passive tests/libfabric/isolated $(BIN)/pytest -rfEs tests/libfabric $(ARGS)

# The libraries that NIXL's plug-in needs, less those that the system has.
.libfabric/plug-in: tests/libfabric/no_gpu.c
	micromamba create --quiet --yes --prefix "$(CURDIR)/.libfabric" --channel conda-forge libfabric1=2.6 libhwloc
	@mkdir -p $@ && cd $@ && ln -sf ../lib/*.so.* . && rm -f libstdc++* libgcc_s* libgomp* libz.*
	@$(CC) -shared -fPIC -Wl,-soname,libcuda.so.1 -o $@/libcuda.so.1 $<
	@for name in libcudart.so.12 libcudart.so.13; do \
		$(CC) -shared -fPIC -Wl,-soname,$$name,--default-symver -o $@/$$name $<; done

# Every test on the newest release, and then a part of them on the one before it.
# `make test-vllm VLLM=0.35.0` runs every test on that release alone.
test-vllm: $(addprefix .venv-vllm/releases/,$(or $(VLLM),$(VLLM_NEWEST) $(VLLM_PREVIOUS)))
	$(call test-on-vllm,$(or $(VLLM),$(VLLM_NEWEST)))
	$(if $(VLLM),,$(call test-on-vllm,$(VLLM_PREVIOUS)) -m every_release)

test-on-vllm = export PYTHONPATH="$(CURDIR)/.venv-vllm/releases/$1" PYTHONDONTWRITEBYTECODE= && \
	.venv-vllm/bin/python -m tests.resolve vllm && .venv-vllm/bin/pytest -rfEs tests/integrations/vllm $(ARGS)

# `akv bench`, and the parts that are not in the wheel. docs/performance.md describes them.
bench: .venv/compiled
	@$(BIN)/python -m benchmarks $(ARGS)

# Time to the first token under vLLM, beside vLLM's own offloading and LMCache. It needs a C compiler.
bench-vllm: .venv-vllm/lmcache
	@PYTHONPATH="$(CURDIR)/$<" PYTHONDONTWRITEBYTECODE= tests/integrations/vllm/rivals/isolated \
		.venv-vllm/bin/python -m tests.integrations.vllm.measure_turns $(ARGS)

# In a folder of its own, since its requirements would replace some of vLLM's.
.venv-vllm/lmcache: tests/integrations/vllm/rivals/requirements.txt | .venv-vllm/releases/$(VLLM_NEWEST)
	@rm -rf $@ $@.part
	@$(VLLM_PIP) --no-deps --target $@.part -r $< >&2
	@mv $@.part $@

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the state diagrams in docs/ from the tables in the source.
docs: .venv/installed
	$(BIN)/python -m tests.docs.diagrams

# For the stores' tests, which skip without them. This needs apt, as root, and micromamba.
servers: .servers/bin/weed .servers/valkey/bin/valkey-server
	@command -v redis-server >/dev/null || \
		{ apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qqy redis-server; }

# 4.18 works too, but refuses writes for its first 15 seconds.
.servers/bin/weed:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.servers" --channel conda-forge seaweedfs=4.09

# In a prefix of its own, because it also installs itself under the name redis-server.
.servers/valkey/bin/valkey-server: | .servers/bin/weed
	micromamba create --quiet --yes --prefix "$(CURDIR)/.servers/valkey" --channel conda-forge valkey-server=9.1

# Takes pip's arguments. All output goes to standard error, which leaves standard output to `--json`.
define install
@echo "Installing into .venv, which takes a few minutes the first time" >&2
@$(PYTHON) -m venv .venv >&2
@$(BIN)/python -m pip install -q 'pip>=25.1' >&2
@$(BIN)/python -m pip install --no-compile -c constraints.txt $1 >&2
endef

.venv/installed-demo: pyproject.toml constraints.txt
	$(call install,-e '.[demo]')
	@touch $@

# This includes all that the demo needs.
.venv/installed: pyproject.toml constraints.txt
	$(call install,-q -e '.[test]' --group lint --group bench)
	@touch $@ .venv/installed-demo

# pip would take a minute over this, on one core. As with pip, a file that does not compile is skipped.
.venv/compiled: .venv/installed
	@$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
	@touch $@

.venv/installed-cuda: .venv/compiled
	@$(BIN)/python -m pip install -q -c constraints.txt -e '.[cuda]' >&2
	@touch $@

VLLM_PIP := .venv-vllm/bin/pip install -q --no-compile --no-warn-conflicts
VLLM_REQUIREMENTS := .venv-vllm/bin/python -P tests/integrations/vllm/requirements.py

# vLLM's official wheel, less what only a GPU needs, with the torch of .venv and our CPU platform.
.venv-vllm/releases/$(VLLM_NEWEST): pyproject.toml constraints.txt \
		tests/integrations/vllm/requirements.py tests/integrations/vllm/plugin/pyproject.toml
	@echo "Installing into .venv-vllm, which takes a few minutes the first time" >&2
	@$(PYTHON) -m venv .venv-vllm
	@$(VLLM_PIP) --no-deps vllm==$(VLLM_NEWEST) >&2
	@$(VLLM_REQUIREMENTS) > .venv-vllm/requirements.txt
	@$(VLLM_PIP) -r .venv-vllm/requirements.txt $$(grep '^torch==' constraints.txt) triton \
		vllm-router==0.1.17 tests/integrations/vllm/plugin -e . \
		httpx pytest pytest-asyncio pytest-timeout uv >&2
	@mkdir -p $@ && touch $@

# A release's folder goes first on the path. The newest one's is empty. An older one's has its wheel
# and the transformers that it asks for.
.venv-vllm/releases/%: | .venv-vllm/releases/$(VLLM_NEWEST)
	@rm -rf $@.part
	@$(VLLM_PIP) --no-deps --target $@.part vllm==$* >&2
	@$(VLLM_PIP) --no-deps --target $@.part \
		"$$(PYTHONPATH=$@.part $(VLLM_REQUIREMENTS) | grep '^transformers')" >&2
	@mv $@.part $@

.PHONY: test-sglang

# The servers run where only loopback can be reached, so the one real model is fetched first.
test-sglang: .venv-sglang/installed
	.venv-sglang/bin/python -m tests.resolve sglang
	@.venv-sglang/bin/python -m tests.integrations.sglang.real_model
	tests/integrations/sglang/isolated .venv-sglang/bin/pytest -rfEs tests/integrations/sglang $(ARGS)

# This is the official wheel, unedited. The file that is emptied describes torchvision's compiled
# operators, which SGLang does not use, and which do not load beside a CPU build of torch.
.venv-sglang/installed: pyproject.toml tests/integrations/sglang/requirements.txt tests/integrations/sglang/cpu/pyproject.toml
	@echo "Installing into .venv-sglang, which takes about five minutes" >&2
	@$(PYTHON) -m venv .venv-sglang
	@.venv-sglang/bin/pip install -q --no-warn-conflicts -r tests/integrations/sglang/requirements.txt \
		-e tests/integrations/sglang/cpu -e . >&2
	@.venv-sglang/bin/pip install -q --no-deps sglang==1.0.1 >&2
	@truncate --size 0 .venv-sglang/lib/python*/site-packages/torchvision/_meta_registrations.py
	@touch $@
