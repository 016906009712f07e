"""The commands that serve an NVFP4 export, and where an engine's result will not be the trained policy."""

import shlex
from pathlib import Path

from nvfp4_rl.config.precision import Precision

# The families whose NVFP4 exports no engine loads, and what to tell their users.
WITHOUT_AN_ENGINE = {
    "gpt_oss": "For gpt-oss, vLLM and transformers need --format bf16.",
    **dict.fromkeys(
        ("qwen3_5_text", "qwen3_5_moe_text"), "vLLM takes Qwen3.5 only in the multimodal layout that Qwen publishes."
    ),
}


def serving_advice(layout: str, precision: Precision, family: str, target: Path) -> str:
    vllm = _vllm(target)
    sglang = f"python -m sglang.launch_server --model-path {shlex.quote(str(target))}"
    if precision.activations == "bf16":
        lines = ["On any GPU, vLLM uses these weights with BF16 activations, which is the run's policy:", f"  {vllm}"]
        if layout == "modelopt":
            lines += _sglang_weight_only(sglang, family)
    else:
        lines = ["On Hopper, vLLM uses these weights with BF16 activations:", f"  {vllm}"]
        lines += _on_blackwell(layout, precision, vllm, sglang)
    if precision.scale_search == "all":
        lines.append("Warning: no engine searches the activations' scales. The weights are as they were trained.")
    lines += [
        "On N GPUs, keep each expert whole: a part of one would get activation scales of its own. Add:",
        "  to vLLM, --tensor-parallel-size N --enable-expert-parallel",
        "  to SGLang, --tp-size N --ep-size N",
        "transformers cannot load these files. Give it --format bf16.",
    ]
    return "\n".join(lines)


def dense_serving_advice(precision: Precision, target: Path, transformers_reads: bool) -> str:
    lines = ["On any GPU, vLLM uses these weights with BF16 activations:", f"  {_vllm(target)}"]
    if precision.activations != "bf16":
        lines.append(
            "The run quantized the activations too, so vLLM's replies may differ. Those of `nvfp4-rl serve` do not."
        )
    if not transformers_reads:
        lines.append("For transformers, export with --format compressed-tensors or bf16 instead.")
    return "\n".join(lines)


def _vllm(target: Path) -> str:
    # vLLM would apply the top-k and top-p of the model's generation_config.json, which RL never used.
    return f"vllm serve {shlex.quote(str(target))} --generation-config vllm"


def _sglang_weight_only(sglang: str, family: str) -> list[str]:
    # Its class for GLM would merge the BF16 shared expert into the packed ones.
    unfused = " --disable-shared-experts-fusion" if family == "glm4_moe" else ""
    return [
        "SGLang needs Marlin for that. On Blackwell it would otherwise quantize the activations:",
        f"  {sglang} --moe-runner-backend marlin{unfused}",
    ]


def _on_blackwell(layout: str, precision: Precision, vllm: str, sglang: str) -> list[str]:
    on_sm120 = [
        "Warning: on compute capability 12 (RTX 50, RTX PRO, GB10), vLLM has no per-token scales, and scales "
        "activations by a placeholder. Keep them in BF16 there:",
        f"  {vllm} --moe-backend marlin",
    ]
    if layout != "modelopt":
        problem = "Warning: on SM100 use --format modelopt. With this one, engines scale activations by a placeholder."
        return [problem, *on_sm120]
    lines = [
        "On SM100 (B200, GB200), one scale for each token is a launch option. The file's own is a placeholder:",
        f"  {vllm} --quantization-config.moe.activation=nvfp4_per_token",
        f"  {_sglang_variables(precision)} {sglang} --moe-runner-backend flashinfer_trtllm_routed",
    ]
    if precision.four_over_six != "none":
        lines.append(
            "Warning: vLLM fixes the activation bound at 448 and has no four-over-six setting, and this policy "
            f"uses {precision.four_over_six} with bound {precision.bound.activations}. Its activations will differ."
        )
    return [*lines, *on_sm120, "Warning: do not use TensorRT-LLM. It would take the placeholder as the scale."]


def _sglang_variables(precision: Precision) -> str:
    variables = ["SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION=1", "FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH=1"]
    if precision.four_over_six != "none":
        variables += [
            "FLASHINFER_NVFP4_4OVER6=1",
            f"FLASHINFER_NVFP4_4OVER6_ERR_MODE={precision.four_over_six.upper()}",
        ]
        if precision.bound.activations == 256:
            variables.append("FLASHINFER_NVFP4_4OVER6_E4M3_USE_256=1")
    return " ".join(variables)
