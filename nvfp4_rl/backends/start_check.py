"""Before a job trusts kernels on a chip or with libraries that are not the measured ones: are they right and exact?"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.probes import BATCHES, TOKENS, Probe
from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.errors import UserError


class KernelFault(UserError):
    def __init__(self, probe: Probe, backend: Backend, problem: str, is_only_inexact: bool = False) -> None:
        self.finding = f"on this GPU, {probe.name} {problem}."
        self.is_native = backend.packs_operands and probe.name == "the nvfp4 GEMM"
        way_out = "rollout.exact=false" if is_only_inexact else "launch.device=cpu"
        super().__init__(f"{self.finding} Set {'launch.kernels=portable' if self.is_native else way_out}.")


@torch.no_grad()
def check_kernels(backend: Backend, probes: Iterable[Probe]) -> None:
    """Stop at the first operation that fails, differs from the reference, or is not as exact as it must be."""
    reference = Reference(backend.device, exact=False)
    for probe in probes:
        whole = _results(probe, backend, TOKENS)
        expected = probe.run(reference, TOKENS)
        for count in (TOKENS, *BATCHES) if probe.is_forward else (TOKENS,):
            results = whole if count == TOKENS else _results(probe, backend, count)
            rows = slice(None if count == TOKENS else count)
            if not all(_is_near(got, want[rows], probe.tolerance) for got, want in zip(results, expected, strict=True)):
                raise KernelFault(probe, backend, f"differs from the reference in a batch of {count}")
            if backend.exact and not all(got.equal(was[rows]) for got, was in zip(results, whole, strict=True)):
                problem = f"gives other bits in a batch of {count} than in one of {TOKENS}"
                raise KernelFault(probe, backend, problem, is_only_inexact=True)


def _results(probe: Probe, backend: Backend, tokens: int) -> Sequence[Tensor]:
    try:
        results = probe.run(backend, tokens)
        if backend.device.type == "cuda":
            torch.cuda.synchronize()  # or the next probe would get the blame
    except Exception as error:  # Triton, Humming and PyTorch share no narrower class
        raise KernelFault(probe, backend, f"failed with {type(error).__name__}: {error}") from error
    return results


def _is_near(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if not (tolerance and actual.is_floating_point()):
        return actual.equal(expected)
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())
