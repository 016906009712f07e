# `make quickstart` and `make test` need only Python 3 with venv. They fetch uv, and through it Python 3.12.
BIN := .venv/bin
UV := .venv/uv/bin/uv
COMPILE := $(UV) pip compile --quiet --python-version 3.12 --no-header --no-annotate
VERIFIERS := examples/with_verifiers/requirements

.PHONY: quickstart test test-long test-gpu test-install test-libraries test-slurm lint constraints

quickstart: .venv/installed
	$(BIN)/nemo-run launch recipes/quickstart.yaml

# Two workers with one thread each: threads that share a core spend their time waiting for each other.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not long"

test-long: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m long

# A test that cannot run fails. Leave some out by their markers, as in `make test-gpu ONLY="not te"`.
test-gpu: .venv/installed
	$(BIN)/pytest --require-gpu -m "$(ONLY)"

# Without constraints.txt, so on the newest PyTorch that pyproject.toml allows. It builds from a copy, since setuptools
# would leave a build folder here, and take stale files from it the next time.
test-install: | $(UV)
	set -e; place=$$(mktemp -d); trap 'rm -rf "$$place"' EXIT; \
	mkdir "$$place/source"; cp -a pyproject.toml README.md LICENSE nvfp4_rl launch patches recipes "$$place/source"; \
	$(UV) venv --quiet --python 3.12 "$$place/venv"; \
	$(UV) pip install --quiet --python "$$place/venv" "$$place/source" pytest hypothesis; \
	tests/installed.sh "$$place/venv"; \
	"$$place/venv/bin/pytest" --quiet tests/test_private_apis.py tests/distributed/test_codec.py

# The examples for other people's environments. verifiers cannot share a Python environment with NeMo-Run.
test-libraries: .venv/installed
	$(UV) venv --quiet --allow-existing --python 3.12 .venv/libraries/verifiers
	$(UV) pip install --quiet --compile-bytecode --python .venv/libraries/verifiers -r $(VERIFIERS).txt
	$(UV) pip install --quiet --python $(BIN)/python --target .venv/libraries/gym reasoning-gym==0.1.25 $$(grep ^numpy== constraints.txt)
	NVFP4_RL_LIBRARIES=$(CURDIR)/.venv/libraries OMP_NUM_THREADS=1 $(BIN)/pytest -m libraries tests/endpoint

# As root on Debian 12: real time limits and requeues take a quarter of an hour.
test-slurm: .venv/installed
	NVFP4_RL_THROWAWAY_SLURM=1 launch/local_slurm.sh $(BIN)/pytest -m slurm tests/launch

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Keeps the pinned versions where they still fit the requirements.
constraints: $(UV)
	$(COMPILE) --extra dev pyproject.toml -o constraints.txt
	$(COMPILE) $(VERIFIERS).in -o $(VERIFIERS).txt

.venv/installed: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python 3.12 .venv
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --constraints constraints.txt --editable '.[dev]'
	touch $@

$(UV):
	python3 -m venv .venv/uv
	.venv/uv/bin/pip install --quiet uv
