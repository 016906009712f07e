"""The commands that serve an NVFP4 export, and where an engine's result will not be the trained policy."""

import shlex
from pathlib import Path

from nvfp4_rl.config.precision import Precision


def serving_advice(layout: str, precision: Precision, target: Path) -> str:
    folder = shlex.quote(str(target))
    # RL sampled with no top-k or top-p, and vLLM would apply those of the model's generation_config.json.
    vllm = f"vllm serve {folder} --generation-config vllm"
    chips = "On any GPU" if precision.activations == "bf16" else "On Hopper"
    lines = [f"{chips}, vLLM uses these weights with BF16 activations:", f"  {vllm}"]
    if precision.activations == "bf16":
        lines.append("That is the policy that was trained.")
    elif layout == "modelopt":
        lines += [
            "On SM100 (B200, GB200), one scale for each token is a launch option. The file's own is a placeholder:",
            f"  {vllm} --quantization-config.moe.activation=nvfp4_per_token",
            f"  {_sglang(precision, folder)}",
        ]
        if precision.four_over_six != "none":
            lines.append(
                "Warning: vLLM fixes the activation bound at 448 and has no four-over-six setting, and this policy "
                f"uses {precision.four_over_six} with bound {precision.bound.activations}. Its activations will differ."
            )
    else:
        lines.append(
            "Warning: on Blackwell use --format modelopt. With this one, engines scale activations by a placeholder."
        )
    if precision.scale_search == "all":
        lines.append("Warning: no engine searches the activations' scales. The weights are as they were trained.")
    if layout == "compressed-tensors":
        lines.append(
            "Warning: transformers fails on these experts, or drops their global scales. Give it --format bf16."
        )
    lines.append(f"To check the files: nvfp4-rl eval RECIPE model.path={folder} output_dir=NEW_FOLDER")
    return "\n".join(lines)


def _sglang(precision: Precision, folder: str) -> str:
    variables = ["SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION=1", "FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH=1"]
    if precision.four_over_six != "none":
        variables += [
            "FLASHINFER_NVFP4_4OVER6=1",
            f"FLASHINFER_NVFP4_4OVER6_ERR_MODE={precision.four_over_six.upper()}",
        ]
        if precision.bound.activations == 256:
            variables.append("FLASHINFER_NVFP4_4OVER6_E4M3_USE_256=1")
    server = f"python -m sglang.launch_server --model-path {folder} --moe-runner-backend flashinfer_trtllm_routed"
    return " ".join([*variables, server])
