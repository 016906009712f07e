"""What the tests of drafters share."""

from itertools import cycle

import numpy as np

from nvfp4_rl.drafters.lookup import Lookup
from nvfp4_rl.drafters.mtp import Mtp, random_weights


def lookup(model):
    return Lookup(4096, model.blueprint.device)


def mtp(model, cache_tokens=4096):
    return Mtp(model, cache_tokens, random_weights(model.blueprint, seed=0))


def drafting_in_turn(sampler, counts, runs_ahead=True):
    """Replace its measured choice of how many to draft, which would differ from run to run."""
    sampler.draft_count.choose = cycle(counts).__next__
    sampler.runs_ahead = runs_ahead
    return sampler


def generated(sampler, requests):
    return [completion for group in sampler.generate(requests) for completion in group]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.tokens, ours.logprobs, ours.stopped) == (theirs.tokens, theirs.logprobs, theirs.stopped)
        assert ours.kept == theirs.kept
        assert np.array_equal(ours.routes, theirs.routes)
