"""What goes into the sampler and what comes out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

import numpy as np

from nvfp4_rl.config.recipe import MOST_KEPT
from nvfp4_rl.errors import UserError


class Sets(IntEnum):
    """What tokens are drawn from. A step does what the highest of its rows needs."""

    WHOLE = 0  # the vocabulary
    TRUNCATED = 1
    RECORDED = 2  # truncated, to at most `MOST_KEPT` tokens, which the completion keeps


@dataclass(frozen=True)
class SamplingParams:
    """How a token is drawn: by the temperature, then top-k, then top-p."""

    temperature: float = 1.0  # 0 takes the most likely token
    top_k: int | None = None
    top_p: float | None = None
    records_sets: bool = False  # for the trainer, if top-k or top-p makes any

    def __post_init__(self) -> None:
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top_k must be at least 1, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if self.records_sets and (self.top_k or 0) > MOST_KEPT:
            raise UserError(f"training keeps at most {MOST_KEPT} tokens of a draw, so top_k cannot be {self.top_k}.")

    @cached_property
    def sets(self) -> Sets:
        if not self.temperature or (self.top_k is None and self.top_p in (None, 1)):
            return Sets.WHOLE
        return Sets.RECORDED if self.records_sets else Sets.TRUNCATED


@dataclass
class KeptSets:
    """For each of some sampled tokens, those that it was drawn from, in ascending order."""

    tokens: bytearray = field(default_factory=bytearray)  # int32, end to end: a list would take ten times as much
    sizes: list[int] = field(default_factory=list)

    def append(self, tokens: np.ndarray) -> None:
        self.tokens += tokens.tobytes()
        self.sizes.append(len(tokens))

    def extend(self, other: "KeptSets") -> None:
        self.tokens += other.tokens
        self.sizes += other.sizes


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
    logprobs: list[float] = field(default_factory=list)  # of each response token in its set; at temperature 1 if greedy
    versions: list[int] = field(default_factory=list)  # of the weights that sampled each response token
    routes: list[np.ndarray] = field(default_factory=list)  # [layers, top_k] for each token but the last
    kept: KeptSets = field(default_factory=KeptSets)  # for each response token, if its sampling records them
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
