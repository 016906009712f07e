#!/usr/bin/env bash
# What a user does after a plain `pip install`, away from the checkout. The argument is that environment's folder.
set -euo pipefail
tests=$(realpath "$(dirname "$0")")
export PATH=$1/bin:$PATH OMP_NUM_THREADS=1
unset PYTHONPATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$tests/tiny.yaml" .
export NEMORUN_HOME=$work/nemo

python -c 'import torch, triton; print("PyTorch", torch.__version__, "and Triton", triton.__version__)'
nemo-run launch tiny.yaml output_dir=colocated steps=2 launch.processes=2 parallel.expert=2 algorithm.name=ppo
nemo-run launch tiny.yaml output_dir=colocated steps=3 launch.processes=2 parallel.expert=2 algorithm.name=ppo
nemo-run launch tiny.yaml output_dir=overlap steps=2 launch.processes=2 rollout.max_staleness=1
nvfp4-rl rehearse tiny.yaml launch.processes=4 parallel.expert=2
python -c 'from nvfp4_rl.backends.cuda.compiling import machine_code
assert machine_code("attention_fold", (("HEADS", 32), ("SIZE", 128), ("CHUNK", 512), ("AT_ONCE", 20), ("SINKS", 0)))'
