"""The models that Hopper's kernels can run. It imports no torch, so that a launcher can ask at once."""

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.precision.plan import PrecisionPlan


def check_rank(rank: int) -> None:
    if rank % 8:
        raise UserError(f"the GPU's grouped GEMM needs a multiple of 8, not {rank}.")


def check_shapes(spec: ModelSpec, plan: PrecisionPlan) -> None:
    if spec.attention.head_size not in (32, 64, 128):
        raise UserError(f"on a GPU head_dim must be 32, 64 or 128, not {spec.attention.head_size}.")
    for choice in plan.choices.values():
        if choice.weight.kind == "other":
            continue
        _, outputs, inputs = choice.weight.shape
        output_step, input_step = (8, 8) if choice.format == "bf16" else (64, 64)
        if outputs % output_step or inputs % input_step:
            raise UserError(
                f"{choice.weight.label} is {outputs} x {inputs}, "
                f"and the GPU's {choice.format} GEMM needs multiples of {output_step} x {input_step}."
            )
