"""Before a job trusts kernels on a chip where they have not been measured: are they right, and are they exact?"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.probes import BATCHES, TOKENS, Probe, Probes
from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.errors import SettingError
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.precision.plan import PrecisionPlan


@torch.no_grad()
def check_kernels(backend: Backend, spec: ModelSpec, plan: PrecisionPlan) -> None:
    """Stop at the first operation that fails, differs from the reference, or is not as exact as it must be."""
    reference = Reference(backend.device, exact=False)
    for probe in Probes(spec, plan, backend.device):
        whole = _results(probe, backend, TOKENS)
        expected = probe.run(reference, TOKENS)
        for count in (TOKENS, *BATCHES) if probe.is_forward else (TOKENS,):
            results = whole if count == TOKENS else _results(probe, backend, count)
            rows = slice(None if count == TOKENS else count)
            if not all(_is_near(got, want[rows], probe.tolerance) for got, want in zip(results, expected, strict=True)):
                raise _failure(probe, backend, f"differs from the reference in a batch of {count}")
            if backend.exact and not all(got.equal(was[rows]) for got, was in zip(results, whole, strict=True)):
                problem = f"gives other bits in a batch of {count} than in one of {TOKENS}"
                raise _failure(probe, backend, problem, otherwise="rollout.exact=false")


def _results(probe: Probe, backend: Backend, tokens: int) -> Sequence[Tensor]:
    try:
        results = probe.run(backend, tokens)
        if backend.device.type == "cuda":
            torch.cuda.synchronize()  # or the next probe would get the blame
    except Exception as error:  # Triton, Humming and PyTorch share no narrower class
        raise _failure(probe, backend, f"failed with {type(error).__name__}: {error}") from error
    return results


def _is_near(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if not (tolerance and actual.is_floating_point()):
        return actual.equal(expected)
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _failure(probe: Probe, backend: Backend, problem: str, otherwise: str = "launch.device=cpu") -> SettingError:
    is_native = backend.packs_operands and probe.name == "the nvfp4 GEMM"
    way_out = "launch.kernels=portable" if is_native else otherwise
    return SettingError("launch.kernels", f"on this GPU, {probe.name} {problem}. Set {way_out}.")
