"""The share of the weights' 4-bit codes that training changes. A step that changes none leaves those weights alone."""

import torch
from torch import Tensor

from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.projection import QuantizedProjection, trained_parameters
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme
from nvfp4_rl.train.policy import Policy

_MOST_BYTES = 1 << 18  # of each projection. A larger one is sampled by rows


class CodeChanges:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._codes = _sampled_codes(policy.model)

    def metrics(self) -> dict[str, float]:
        """Compare with the last call. Every rank must call this."""
        now = _sampled_codes(self._policy.model)
        flipped, self._codes = now ^ self._codes, now
        changed = (flipped & 0x0F).count_nonzero() + (flipped >> 4).count_nonzero()
        changes, codes = map(sum, zip(*self._policy.world.gather([(int(changed), 2 * len(now))]), strict=True))
        return {"changed_codes_share": changes / codes} if codes else {}


def _sampled_codes(model: LanguageModel) -> Tensor:
    parts = [torch.empty(0, dtype=torch.uint8, device=model.blueprint.device)]
    for _, module in model.named_weights():
        is_trained = isinstance(module, QuantizedProjection) and trained_parameters(module)[0].requires_grad
        if is_trained and isinstance(module.quantization.weights, NVFP4Scheme):
            codes = module.quantize_as_trained().codes
            stride = codes.numel() // _MOST_BYTES | 1  # odd, so that it meets every row of some expert
            parts.append(codes[::stride].flatten())
    return torch.cat(parts)
