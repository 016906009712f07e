"""The models that the GPU kernels can run. It imports no torch, so that a launcher can ask at once."""

from typing import assert_never

from nvfp4_rl.config.precision import Precision
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.mixers import GatedDeltaNet, GroupedAttention, LatentAttention
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.precision.plan import PrecisionPlan


def check_rank(rank: int) -> None:
    if rank % 8:
        raise UserError(f"the GPU's grouped GEMM needs a multiple of 8, not {rank}.")


def check_shapes(spec: ModelSpec, plan: PrecisionPlan) -> None:
    for mixer in spec.mixers:
        match mixer:
            case GroupedAttention():
                check_grouped(mixer)
            case LatentAttention():
                _check_latent(mixer)
            case GatedDeltaNet():
                _check_delta_net(mixer)
            case _:
                assert_never(mixer)
    check_expert_shapes(plan)


def is_checked_on_any_chip(spec: ModelSpec, precision: Precision) -> bool:
    """Whether its kernels have run at only a few shapes. Gated DeltaNet's backward even picks its own by timing."""
    return "fp8" in (precision.attention, precision.cache) or any(
        isinstance(mixer, GatedDeltaNet)
        or (isinstance(mixer, GroupedAttention) and bool(mixer.window or mixer.sinks or mixer.head_size > 128))
        for mixer in spec.mixers
    )


def check_expert_shapes(plan: PrecisionPlan) -> None:
    for choice in plan.choices.values():
        if not choice.weight.is_stacked:
            continue
        _, outputs, inputs = choice.weight.shape
        output_step, input_step = (8, 8) if choice.format == "bf16" else (64, 64)
        if outputs % output_step or inputs % input_step:
            raise UserError(
                f"{choice.weight.label} is {outputs} x {inputs}, "
                f"and the GPU's {choice.format} GEMM needs multiples of {output_step} x {input_step}."
            )


def check_grouped(attention: GroupedAttention) -> None:
    if attention.head_size not in (32, 64, 128, 256):
        raise UserError(f"on a GPU head_dim must be 32, 64, 128 or 256, not {attention.head_size}.")


def _check_delta_net(net: GatedDeltaNet) -> None:
    if net.key_size != net.value_size or net.key_size not in (32, 64, 128):
        sizes = f"{net.key_size} and {net.value_size}"
        raise UserError(
            f"on a GPU linear_key_head_dim and linear_value_head_dim must both be 32, 64 or 128, not {sizes}."
        )
    if not 2 <= net.taps <= 4:
        raise UserError(f"on a GPU linear_conv_kernel_dim must be 2, 3 or 4, not {net.taps}.")


def _check_latent(attention: LatentAttention) -> None:
    if attention.rotary_size not in (16, 32, 64):
        raise UserError(f"on a GPU qk_rope_head_dim must be 16, 32 or 64, not {attention.rotary_size}.")
    if attention.kv_rank % 32:
        raise UserError(f"on a GPU kv_lora_rank must be a multiple of 32, not {attention.kv_rank}.")
    sizes = {"qk_nope_head_dim": (attention.nope_dim, 192), "v_head_dim": (attention.value_size, 256)}
    for key, (size, most) in sizes.items():
        if size % 16 or size > most:
            raise UserError(f"on a GPU {key} must be a multiple of 16 up to {most}, not {size}.")
