PYTHON ?= python3
JOBS ?= $(shell nproc)
SEEDS ?= 2000
FUZZ_SECONDS ?= 30
SOAK_MINUTES ?= 10
SANITIZERS ?= address-undefined thread

VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
PIP := $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt \
  $(if $(CI),--constraint .ci/constraints.txt)
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# Images of containers often set it. Each of the tests' processes would then compile Roost anew.
unexport PYTHONDONTWRITEBYTECODE
# For the packaging tests' builds too, which ccache serves only if these are the same.
export CXX
export CXXFLAGS += $(if $(CI),-Werror)

DOUBLES := $(CURDIR)/build/dev/tests/doubles
CXX_FILES := $(shell find include src tests bench examples -name '*.cpp' -o -name '*.hpp')
BUILD_INPUTS := $(CXX_FILES) CMakeLists.txt tests/CMakeLists.txt $(wildcard cmake/*)
BENCHES := $(addprefix bench-,actors recovery startup steps training goodput all-reduce memory cluster buffers \
  tensors data dashboard)

.PHONY: train install test test-cpp test-python test-slow test-packaging test-cluster test-slurm \
  test-kubernetes test-network test-skypilot test-verbs test-vendors test-browser test-large test-lowest \
  docs test-docs gpu-kit test-gpu build-tests sanitize build-sanitized fuzz lint format \
  experiment-dead-proc experiment-slurm experiment-kubernetes soak soak-exact soak-elastic \
  bench $(BENCHES) clean

train: install
	roost train --inject kill:step=100 --inject kill:step=200,role=lighthouse \
	  --inject kill:step=300 --inject kill:step=300 --inject kill:step=400

install: $(VENV)/.roost

test: test-cpp test-python

test-cpp: build-tests
	ROOST_SIM_SEEDS=$(SEEDS) ctest --test-dir build/dev --output-on-failure --parallel $(JOBS)

build-tests: build/dev/.tests

build/dev/.tests: $(VENV)/.roost tests/doubles/CMakeLists.txt
	cmake --build build/dev --target roost-tests torch-double
	touch $@

test-python: build-tests $(VENV)/.test
	pytest --numprocesses $(JOBS) --dist worksteal

test-slow: build-tests $(VENV)/.test build/titan/.installed
	pytest -m slow --numprocesses $(JOBS) --maxschedchunk 1

docs: install $(VENV)/.docs
	mkdocs build

test-docs: install $(VENV)/.test $(VENV)/.docs
	pytest tests/docs

test-vendors: install $(VENV)/.test $(VENV)/.lint
	tests/vendors/install.sh
	pytest tests/vendors

test-large: install $(VENV)/.test
	pytest -m large

test-browser: install $(VENV)/.test
	tests/browser/install.sh
	tests/cluster/network.sh pytest tests/browser

gpu-kit: .gpu-kit/headers.tar.xz

.gpu-kit/headers.tar.xz: $(VENV)/.build tests/gpu/kit.sh
	tests/gpu/kit.sh

# With the python3 on the caller's PATH, which has a torch for the GPU.
test-gpu: gpu-kit
	PATH="$${PATH#$(BIN):}" tests/gpu/run

build/titan/.installed: tests/titan.txt | $(VENV)/.pip
	rm -rf build/titan
	$(PIP) --no-deps --target build/titan --requirement tests/titan.txt
	touch $@

test-packaging: install $(VENV)/.test .gpu-kit/headers.tar.xz
	pytest -m packaging tests/python/test_packaging.py

test-lowest:
	tests/lowest.sh
	build/lowest/bin/python -m pytest $(patsubst %,tests/python/%.py,ft/test_ft ft/test_ft_state \
	  ft/test_ft_variables train/test_data train/test_splits dashboard/test_dashboard test_released \
	  launch/test_unconverted) -k 'not pinned' \
	  tests/python/ft/test_sharding.py::test_the_gradient_is_the_mean_over_all_ranks_sharded_or_not

# These need root and Debian. Each runs its daemons in namespaces of its own.
test-cluster: test-slurm test-kubernetes test-network test-skypilot test-verbs

test-slurm test-kubernetes: test-%: install $(VENV)/.test
	tests/cluster/install-$*.sh
	tests/cluster/$*.sh pytest tests/cluster/test_$*.py

test-network: install $(VENV)/.test
	tests/cluster/install-network.sh
	tests/cluster/network.sh pytest $(patsubst %,tests/cluster/test_%.py,partitions recovery doctor)

test-skypilot: install $(VENV)/.test
	tests/cluster/install-skypilot.sh
	tests/cluster/network.sh pytest tests/cluster/test_skypilot.py

# Where the headers are new, it configures again.
test-verbs: build-tests
	tests/cluster/install-verbs.sh
	[ -e $(DOUBLES)/libibverbs-d0b1e000.so ] || { cmake build/dev && cmake --build build/dev --target roost-tests; }
	tests/cluster/verbs.sh sh -c 'unit="build/dev/tests/roost-unit --catch_system_errors=no"; \
	  $$unit --run_test=rdma_test && ROOST_SHARED_MEMORY=0 $$unit --run_test=heal_test && \
	  for platform in cuda rocm; do \
	    ROOST_TEST_GPUS=1 GPU_PLATFORM=$$platform LD_LIBRARY_PATH=$(DOUBLES)/$$platform \
	    LD_PRELOAD=$(DOUBLES)/libibverbs-d0b1e000.so \
	    $$unit --run_test="rdma_test/*gpus_memory*,*used_with_nccls*" || exit; \
	  done'

LONG_TEST := pytest --quiet --capture=no --timeout=0

experiment-dead-proc: install $(VENV)/.test $(VENV)/.plots
	$(LONG_TEST) tests/experiments/test_dead_proc.py

experiment-slurm: install $(VENV)/.test $(VENV)/.plots
	tests/cluster/install-slurm.sh
	RIG_NODES=16 RIG_SECONDS=7200 tests/cluster/slurm.sh $(LONG_TEST) tests/experiments/test_slurm_nodes.py

experiment-kubernetes: install $(VENV)/.test $(VENV)/.plots
	tests/cluster/install-kubernetes.sh
	RIG_SECONDS=7200 tests/cluster/kubernetes.sh $(LONG_TEST) tests/experiments/test_pods.py

soak: soak-exact soak-elastic

soak-exact soak-elastic: soak-%: install $(VENV)/.test
	tests/cluster/install-network.sh
	SOAK_MINUTES=$(SOAK_MINUTES) tests/cluster/network.sh $(LONG_TEST) tests/soak -k $*

sanitize: build-sanitized
	for kind in $(SANITIZERS); do \
	  ROOST_SIM_SEEDS=100 ctest --test-dir build/$$kind --output-on-failure --parallel $(JOBS) \
	    --exclude-regex /rocm || exit; \
	done

build-sanitized: $(VENV)/.build
	for kind in $(SANITIZERS); do \
	  cmake -S . -B build/$$kind -G Ninja -DPython_EXECUTABLE="$(BIN)/python" -DROOST_PYTHON=OFF \
	    -DCMAKE_CXX_FLAGS= -DROOST_TESTS=ON -DROOST_ONE_UNIT=$(if $(filter 1,$(JOBS)),ON,OFF) \
	    -DROOST_SANITIZE=$$(echo $$kind | tr - ,) && \
	  cmake --build build/$$kind --target roost-tests || exit; \
	done

fuzz: $(VENV)/.build
	cmake -S . -B build/fuzz -G Ninja -DPython_EXECUTABLE="$(BIN)/python" \
	  -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_FLAGS= -DROOST_TESTS=ON -DROOST_SANITIZE=address,undefined
	cmake --build build/fuzz --target roost-fuzz
	mkdir -p build/fuzz/corpus
	cd build/fuzz && tests/roost-fuzz corpus -dict="$(CURDIR)/tests/fuzz/wire.dict" \
	  -max_total_time=$(FUZZ_SECONDS) -malloc_limit_mb=16 -verbosity=0 -print_final_stats=1

# What the compiler is given: a whole layer at a time, and nothing of nanobind's own.
LIST_UNITS := import json; units = json.load(open("build/dev/compile_commands.json")); \
  print(*(unit["file"] for unit in units if "nanobind" not in unit["output"]), sep="\n")

lint: install $(VENV)/.lint
	@clang-format --dry-run --Werror $(CXX_FILES)
	@python -c '$(LIST_UNITS)' | xargs -d '\n' -n 1 -P $(JOBS) clang-tidy --quiet -p build/dev
	ruff format --check
	ruff check
	mypy
	lint-imports --no-cache

format: $(VENV)/.lint
	clang-format -i $(CXX_FILES)
	ruff check --quiet --fix --exit-zero
	ruff format

ISOLATED := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh

bench: $(BENCHES)

bench-actors: install build/peers/.installed
	cmake --build build/dev --target roost-latency
	python -m compileall -q python  # As pip has done for the peers.
	$(ISOLATED) python bench/actors.py build/peers/bin/python build/dev/tests/roost-latency
	python bench/actor_scaling.py

bench-recovery: install $(VENV)/.test
	$(ISOLATED) python bench/recovery.py

bench-startup: install
	$(ISOLATED) python bench/startup.py

bench-steps: install
	$(ISOLATED) python bench/steps.py

bench-training: install $(VENV)/.test build/peers/.installed
	$(ISOLATED) python bench/training.py build/peers/bin/python

bench-goodput: install $(VENV)/.test build/peers/.installed
	$(ISOLATED) python bench/goodput.py build/peers/bin/python

bench-all-reduce: install build/peers/.installed
	$(ISOLATED) python bench/all_reduce.py build/peers/bin/python

bench-memory: install $(VENV)/.test
	$(ISOLATED) python bench/memory.py

bench-cluster: install $(VENV)/.test
	cmake --build build/dev --target roost-lighthouse-bench
	build/dev/tests/roost-lighthouse-bench
	$(ISOLATED) python bench/hosts.py

bench-buffers: install build/peers/.installed
	$(ISOLATED) python bench/buffers.py build/peers/bin/python

bench-tensors: install build/peers/.installed
	$(ISOLATED) python bench/tensors.py build/peers/bin/python

bench-dashboard: install $(VENV)/.test
	tests/browser/install.sh
	tests/cluster/network.sh python bench/dashboard.py

bench-data: install
	python bench/data.py

build/peers/.installed: bench/peers.txt
	$(PYTHON) -m venv build/peers
	build/peers/bin/pip install --quiet --requirement bench/peers.txt
	touch $@

clean:
	rm -rf build .gpu-kit $(VENV) python/roost/_core.pyi

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade 'pip>=25.1'
	touch $@

$(addprefix $(VENV)/.,build test lint docs plots): $(VENV)/.%: $(VENV)/.pip pyproject.toml \
  constraints.txt
	$(PIP) --group $*
	touch $@

# Editable, so that changes to Python need no build.
$(VENV)/.roost: $(VENV)/.build $(BUILD_INPUTS)
	@echo 'Building Roost; the first time takes a few minutes.'
	$(PIP) --no-build-isolation -C build-dir=build/dev -C cmake.define.ROOST_TESTS=ON \
	  --editable '.[train,dashboard]'
	cp build/dev/_core.pyi python/roost/
	touch $@
