"""Time vLLM's sampling of Qwen3-30B-A3B with random weights. Run this in vLLM's own environment."""

import argparse
import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import vllm

from benchmarks.points import (
    MAX_BATCH,
    MAX_LENGTH,
    PEER_FORMATS,
    PEER_RESULTS,
    POINTS,
    ROLLOUTS,
    all_milliseconds,
    rollout_seconds,
)

_CONFIG = Path(__file__).parent.parent / "recipes/models/Qwen/Qwen3-30B-A3B.json"
_LAYERS = range(48)
_QUANTIZATION = {
    "fp8": {  # as in Qwen's own FP8 checkpoint
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "ignored_layers": [f"model.layers.{layer}.mlp.gate" for layer in _LAYERS],
    },
    "nvfp4": {  # the weights that the flagship quantizes. On Hopper vLLM leaves the activations in BF16
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": ["lm_head", "*self_attn*", "*.mlp.gate", *(f"model.layers.{layer}.mlp*" for layer in _LAYERS[-7:])],
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm_peer", description=__doc__)
    parser.add_argument("format", choices=PEER_FORMATS)
    parser.add_argument("--rollouts", type=int, nargs="+", choices=ROLLOUTS, default=[], help="also time these whole")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        measure(start(arguments.format, Path(folder), arguments.rollouts), arguments.format, arguments.rollouts)


def start(format: str, folder: Path, rollouts: list[int]) -> Any:
    config = json.loads(_CONFIG.read_text())
    weights = format.removesuffix("-fp8-cache")
    if weights in _QUANTIZATION:
        config["quantization_config"] = _QUANTIZATION[weights]
    (folder / "config.json").write_text(json.dumps(config))
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that `apply_model` can take a function
    llm = vllm.LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=MAX_LENGTH,
        max_num_seqs=MAX_BATCH,
        max_num_batched_tokens=16384,
        kv_cache_dtype="auto" if weights == format else "fp8",
        kv_cache_memory_bytes=(14 if weights == format else 7) << 30,
        gpu_memory_utilization=0.1,  # with the cache's size given, this only says how much must be free
        compilation_config={
            "cudagraph_capture_sizes": sorted({*range(1, max(rollouts, default=0) + 1), *dict(POINTS)})
        },
    )
    llm.apply_model(_spread_routing)
    return llm


def measure(llm: Any, format: str, rollouts: list[int]) -> None:
    def generate(prompts: list[list[int]], lengths: list[int]) -> None:
        options = [vllm.SamplingParams(max_tokens=n, ignore_eos=True, logprobs=0, detokenize=False) for n in lengths]
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], options, use_tqdm=False)
        assert [len(output.outputs[0].token_ids) for output in outputs] == lengths

    result = {
        "version": vllm.__version__,
        "card": str(torch.cuda.get_device_properties().uuid),
        "milliseconds": all_milliseconds(generate),
        "rollouts": {responses: rollout_seconds(generate, responses) for responses in rollouts},
    }
    PEER_RESULTS.mkdir(parents=True, exist_ok=True)
    (PEER_RESULTS / f"{format}.json").write_text(json.dumps(result))


def _spread_routing(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are tiny, and would send all tokens to the same few experts."""
    deviations = {"embed_tokens.weight": 1.0, "mlp.gate.weight": 0.02, "lm_head.weight": 0.02}
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight.data.fill_(1)
        for ending, deviation in deviations.items():
            if name.endswith(ending):
                weight.data.normal_(std=deviation)


if __name__ == "__main__":
    main()
