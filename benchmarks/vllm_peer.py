"""Time vLLM's sampling with random weights. Run this in vLLM's own environment."""

import argparse
import json
import os
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import vllm

from benchmarks.points import (
    ACCEPTANCES,
    CONFIG,
    DRAFTER,
    PEER_FORMATS,
    PEER_RESULTS,
    ROLLOUTS,
    WORKS,
    Work,
    peer_name,
    rollout_seconds,
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm_peer", description=__doc__)
    parser.add_argument("format", choices=PEER_FORMATS)
    parser.add_argument("--work", choices=WORKS, default="flagship")
    parser.add_argument("--rollouts", type=int, nargs="+", choices=ROLLOUTS, default=[], help="also time these whole")
    parser.add_argument("--no-steps", action="store_true", help="time only the rollouts")
    parser.add_argument("--acceptance", type=float, choices=ACCEPTANCES, help="draft, and accept this share at random")
    parser.add_argument("--drafts", type=int, default=5, help="in each pass, with --acceptance")
    arguments = parser.parse_args()
    format, rollouts, acceptance = arguments.format, arguments.rollouts, arguments.acceptance
    steps = not (arguments.no_steps or acceptance)
    if not (steps or rollouts):
        parser.error("--no-steps and --acceptance need --rollouts")
    if rollouts and arguments.work != "flagship":
        parser.error("only the flagship has --rollouts")
    work, name = WORKS[arguments.work], peer_name(format, acceptance, arguments.work)
    with TemporaryDirectory() as folder:
        drafting = speculation(Path(folder, "drafter"), acceptance, arguments.drafts) if acceptance else None
        measure(start(format, work, Path(folder), rollouts, drafting), name, rollouts, work if steps else None)


def speculation(folder: Path, acceptance: float, drafts: int) -> dict[str, Any]:
    """Write the config of the drafter that `rollouts` times, and return vLLM's settings for it."""
    layers = DRAFTER["transformer_layer_config"] | {"model_type": "qwen3", "head_dim": CONFIG["head_dim"]}
    layers |= {key: CONFIG[key] for key in ("max_position_embeddings", "rope_theta")}
    config = layers | {
        "architectures": ["DFlashDraftModel"],
        "dflash_config": {
            "mask_token_id": DRAFTER["mask_token_id"],
            "target_layer_ids": [layer - 1 for layer in DRAFTER["aux_hidden_state_layer_ids"]],  # it counts outputs
        },
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "1")  # only this one has the drafter in a whole CUDA graph
    return {
        "method": "dflash",
        "model": str(folder),
        "num_speculative_tokens": drafts,
        "draft_sample_method": "probabilistic",  # greedy drafts from dummy weights repeat one token, and its experts
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": [acceptance**place for place in range(1, drafts + 1)],
    }


def quantization(weights: str, config: dict[str, Any]) -> dict[str, Any]:
    is_multimodal = "text_config" in config
    layers = range(config.get("text_config", config)["num_hidden_layers"])
    if weights == "fp8":  # as in Qwen's own FP8 checkpoints
        small = ["mlp.gate", *(["linear_attn.in_proj_a", "linear_attn.in_proj_b"] * is_multimodal)]
        prefix = "model.language_model" if is_multimodal else "model"
        ignored = [f"{prefix}.layers.{layer}.{module}" for layer in layers for module in small]
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "ignored_layers": ignored,
        }
    # The weights that the flagship quantizes. On Hopper vLLM leaves the activations in BF16.
    ignore = ["*lm_head", "*self_attn*", "*linear_attn*", "*shared_expert*", "*visual*", "*.mlp.gate"]
    ignore += [f"*.layers.{layer}.mlp*" for layer in layers[-(len(layers) * 15 // 100) :]]
    return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ignore}


def start(format: str, work: Work, folder: Path, rollouts: list[int], drafting: dict[str, Any] | None) -> Any:
    config = dict(work.config)
    weights = format.removesuffix("-fp8-cache")
    if weights != "bf16":
        config["quantization_config"] = quantization(weights, config)
    (folder / "config.json").write_text(json.dumps(config))
    batches = range(1, max(rollouts, default=0) + 1)
    sizes = (
        [batch * (1 + drafting["num_speculative_tokens"]) for batch in batches]
        if drafting
        else [*batches, *dict(work.points)]
    )
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that `apply_model` can take a function
    llm = vllm.LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=work.max_length,
        max_num_seqs=max(rollouts) if drafting else work.max_batch,
        language_model_only=True,
        max_num_batched_tokens=16384,
        kv_cache_dtype="auto" if weights == format else "fp8",
        kv_cache_memory_bytes=work.peer_cache_gib << (30 if weights == format else 29),
        gpu_memory_utilization=0.1,  # with the cache's size given, this only says how much must be free
        compilation_config={"cudagraph_capture_sizes": sorted(set(sizes))},
        speculative_config=drafting,
        gdn_prefill_backend=None if find_spec("flashinfer") else "triton",
    )
    llm.apply_model(_spread_routing)
    return llm


def measure(llm: Any, name: str, rollouts: list[int], steps: Work | None) -> None:
    def generate(prompts: list[list[int]], lengths: list[int]) -> None:
        options = [vllm.SamplingParams(max_tokens=n, ignore_eos=True, logprobs=0, detokenize=False) for n in lengths]
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], options, use_tqdm=False)
        assert [len(output.outputs[0].token_ids) for output in outputs] == lengths

    for responses in rollouts:
        rollout_seconds(generate, responses, shortened=64)
    result = {
        "version": vllm.__version__,
        "card": str(torch.cuda.get_device_properties().uuid),
        "milliseconds": steps.milliseconds(generate) if steps else {},
        "rollouts": {responses: rollout_seconds(generate, responses) for responses in rollouts},
    }
    PEER_RESULTS.mkdir(parents=True, exist_ok=True)
    (PEER_RESULTS / f"{name}.json").write_text(json.dumps(result))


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
