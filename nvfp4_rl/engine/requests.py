"""What goes into the sampler and what comes out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class SamplingParams:
    """How a token is drawn. Top-k, then top-p, give another policy than the trainer's, so they serve evaluations."""

    temperature: float = 1.0  # 0 takes the most likely token
    top_k: int | None = None
    top_p: float | None = None

    @cached_property
    def truncates(self) -> bool:
        return bool(self.temperature and (self.top_k or self.top_p))


@dataclass(frozen=True)
class Request:
    """One prompt, to be continued once for each seed."""

    prompt: list[int]
    seeds: list[int]
    max_tokens: int
    sampling: SamplingParams = SamplingParams()
    stop_tokens: frozenset[int] = frozenset()
    stop_rule: Callable[[list[int], int], bool] | None = None  # is given the tokens, and where the response starts
    group: int = 0  # below 2^31. Drafts are looked up in the text of the requests that share it


@dataclass(eq=False)
class Completion:
    """One continuation. It grows while it is sampled, and nothing in it is ever rewritten."""

    request: Request
    index: int  # into `request.seeds`
    tokens: list[int]  # the prompt, then the response
    logprobs: list[float] = field(default_factory=list)  # of each response token; at temperature 1 if greedy
    versions: list[int] = field(default_factory=list)  # of the weights that sampled each response token
    routes: list[np.ndarray] = field(default_factory=list)  # [layers, top_k] for each token but the last
    prefilled: int = 0  # tokens that were computed for it, other than by decoding
    passes: int = 0  # of the model that drew its tokens: fewer than those, if drafts were accepted
    stopped: bool = False  # by a token or the request's rule, and not by its length

    def add(self, token: int, logprob: float, version: int) -> None:
        request = self.request
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        self.stopped = token in request.stop_tokens
        if request.stop_rule and not self.stopped:
            self.stopped = request.stop_rule(self.tokens, len(request.prompt))

    @property
    def seed(self) -> int:
        return self.request.seeds[self.index]

    @property
    def response(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.logprobs) >= self.request.max_tokens
