"""From hidden states to tokens. This runs inside a step's CUDA graph, so it never waits for the device."""

import torch
from torch import Tensor

from nvfp4_rl.backends.kept_scores import score_among
from nvfp4_rl.backends.operands import Truncation
from nvfp4_rl.engine.inputs import Inputs
from nvfp4_rl.engine.requests import Sets
from nvfp4_rl.model.language_model import LanguageModel


def draw(
    model: LanguageModel, hidden: Tensor, positions: Tensor, inputs: Inputs
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """Return the tokens, their log-probabilities, and if any row records its set, the sets and their sizes."""
    backend, given = model.blueprint.backend, inputs.on_device
    logits = model.logits(hidden)
    scoring = model.logit_temperature(torch.where(given.temperatures > 0, given.temperatures, 1.0))
    if inputs.sets != Sets.WHOLE:
        kept = backend.truncate(logits, scoring, Truncation(given.top_k, given.top_p, given.is_listed))
    tokens = backend.sample(logits, model.logit_temperature(given.temperatures), given.seeds, positions)
    logprobs = backend.score(logits, tokens, scoring).logprob
    if inputs.sets != Sets.RECORDED:
        return tokens, logprobs, ()
    # The same value, but summed in the trainer's order. A NaN outside the set must still show.
    among_kept = score_among(backend, logits, kept, tokens, scoring).logprob
    logprobs = torch.where((given.is_listed > 0) & logprobs.isfinite(), among_kept, logprobs)
    return tokens, logprobs, (kept, (kept >= 0).sum(1))
