"""What goes into the sampler and what comes out."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Request:
    """One prompt, to be continued once for each seed. The prompt is prefilled once for all of them."""

    prompt: list[int]
    seeds: list[int]
    max_tokens: int
    temperature: float = 1.0
    stop_tokens: frozenset[int] = frozenset()


@dataclass(eq=False)
class Completion:
    """One continuation. It grows while it is sampled, and nothing in it is ever rewritten."""

    request: Request
    index: int  # into `request.seeds`
    tokens: list[int]  # the prompt, then the response
    logprobs: list[float] = field(default_factory=list)  # of each response token; at temperature 1 if greedy
    versions: list[int] = field(default_factory=list)  # of the weights that sampled each response token
    routes: list[np.ndarray] = field(default_factory=list)  # [layers, top_k] for each token but the last

    @property
    def response(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def stopped(self) -> bool:
        return bool(self.logprobs) and self.tokens[-1] in self.request.stop_tokens

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.logprobs) >= self.request.max_tokens
