"""Which ranks a trajectory reaches, on real processes."""

import io
import json
import os
import pickle
from collections import defaultdict
from functools import partial

import pytest

from nvfp4_rl.rollout.episodes import Payload
from nvfp4_rl.train.samples import Sample
from tests import forked
from tests.processes import records

EVERY_PASS = ["steps=2", "algorithm.name=ppo", "algorithm.kl=0.1", "algorithm.mini_batches=2", "rollout.audit=true"]
WITH_ROUTES = ["steps=2", "rollout.exact=false", "rollout.replay_routing=true"]
FEWER_SAMPLES_THAN_RANKS = ["steps=2", "rollout.prompts=2", "rollout.samples=2", "algorithm.mini_batches=2"]
OVERLAP = ["rollout.max_staleness=1", "rollout.sampler_ranks=1"]


class _Search(pickle.Pickler):
    """Finds samples and payloads in a message, however deep it lies."""

    def __init__(self):
        super().__init__(io.BytesIO())
        self.found = []

    def reducer_override(self, item):
        if isinstance(item, Sample) and len(item.loss_positions):
            self.found.append(item.tokens.tolist())
        if isinstance(item, Payload):
            self.found += [segment.tokens for segment in item.segments]
        return NotImplemented


def record_traffic(folder):
    """Note the sequences that arrive from other trainer ranks, and those that this one runs, with the pass's number."""
    from nvfp4_rl.distributed import world
    from nvfp4_rl.train import micro_batches

    done = []

    def note(event, sequences):
        with (folder / f"rank{os.environ['RANK']}.jsonl").open("a") as file:
            file.writelines(json.dumps([event, len(done), tokens]) + "\n" for tokens in sequences)

    def arrived(message):
        (search := _Search()).dump(message)
        note("arrived", search.found)
        return message

    def micro_batch(samples, members, *others):
        note("ran", [samples[number].tokens.tolist() for number in members])
        return originals["micro_batch"](samples, members, *others)

    def run(*arguments, **options):
        result = originals["run"](*arguments, **options)
        done.append(1)
        return result

    originals = {
        "decode": world.decode,
        "micro_batch": micro_batches.micro_batch,
        "run": micro_batches.MicroBatchRunner._run,
    }
    micro_batches.micro_batch, micro_batches.MicroBatchRunner._run = micro_batch, run
    world.decode = lambda content: arrived(originals["decode"](content))


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (4, [*EVERY_PASS, "parallel.expert=2", "parallel.pipeline=2"]),
        (2, [*WITH_ROUTES, "parallel.expert=2"]),
        (3, [*FEWER_SAMPLES_THAN_RANKS, "parallel.expert=1"]),
        (3, [*EVERY_PASS, *OVERLAP, "parallel.expert=2"]),
    ],
    ids=["pipeline", "routes", "idle-rank", "overlap"],
)
def test_a_rank_receives_only_the_sequences_that_it_runs(tmp_path, ranks, settings):
    before = partial(record_traffic, tmp_path)
    forked.finish_ranks(forked.start_ranks(ranks, tmp_path / "run", *settings, before=before))
    arrivals = 0
    for file in tmp_path.glob("rank*.jsonl"):
        seen = defaultdict(set)
        for event, number, tokens in map(json.loads, file.read_text().splitlines()):
            seen[event].add((number, *tokens))
        assert seen["arrived"] <= seen["ran"], file.name
        arrivals += len(seen["arrived"])
    assert arrivals


def test_rank_0_logs_the_episodes_that_other_ranks_hold(tmp_path):
    settings = ["steps=1", "eval.save_responses=true", "eval.samples=2", "eval.temperature=1", "rollout.audit=true"]
    settings += ["optimizer.lr=0"]  # or the weights would differ by rounding
    forked.train(tmp_path / "one", *settings)
    forked.finish_ranks(forked.start_ranks(2, tmp_path / "two", *settings))
    for name in ("episodes", "eval", "responses/step_00000001"):
        assert records(tmp_path / "two", name) == records(tmp_path / "one", name) != []
    [row] = records(tmp_path / "two")
    assert (row["logprob_gap_tokens"], row["logprob_gap_max"]) == (row["tokens"], 0)
