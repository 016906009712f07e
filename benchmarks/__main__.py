"""Print every benchmark, or the named ones, as Markdown tables."""

import argparse
import sys
from collections.abc import Callable, Iterator

import torch

from benchmarks.against_vllm import against_vllm, long_against_vllm, qwen3_5_against_vllm
from benchmarks.agents import agents
from benchmarks.decode import (
    decode,
    decode_batches,
    decode_families,
    decode_presets,
    transformers_generate,
    weight_search,
    weights,
)
from benchmarks.hybrids import hybrid_decode, hybrid_training
from benchmarks.interfaces import checkpoints, portable, public_quantizers, start_up, top_p
from benchmarks.kernels import experts, quantizer
from benchmarks.models import free_memory
from benchmarks.rollouts import rollouts, useless_drafts
from benchmarks.stock_megatron import stock_megatron
from benchmarks.tables import Row, print_table
from benchmarks.timing import bandwidth
from benchmarks.training import rl_step, shared_prompt, training
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, World, start_world

_ALL: list[Callable[[World], Iterator[Row]]] = [
    against_vllm,
    long_against_vllm,
    qwen3_5_against_vllm,
    rollouts,
    useless_drafts,
    agents,
    quantizer,
    experts,
    decode,
    decode_batches,
    decode_families,
    decode_presets,
    hybrid_decode,
    hybrid_training,
    weights,
    weight_search,
    training,
    shared_prompt,
    rl_step,
    transformers_generate,
    stock_megatron,
    public_quantizers,
    top_p,
    portable,
    checkpoints,
    start_up,
]


def main() -> None:
    benchmarks = {benchmark.__name__: benchmark for benchmark in _ALL}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(benchmarks))
    names = parser.parse_args().names or list(benchmarks)
    if unknown := set(names) - benchmarks.keys():
        parser.error(f"no benchmark {min(unknown)}; there are {', '.join(benchmarks)}")
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a Hopper GPU with 80 GB.")
    with start_world(Rendezvous.alone(), Parallel(), "cuda") as world:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copies at {bandwidth() / 1e12:.2f} TB/s")
        for name in names:
            torch.manual_seed(0)
            print_table(name, benchmarks[name](world))
            free_memory()


main()
