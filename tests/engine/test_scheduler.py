"""The scheduler against a cache that holds, in each slot, all the tokens that its key would depend on."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.data.sets import SetSpec
from nvfp4_rl.engine.cache import CacheManager
from nvfp4_rl.engine.pages import SCRATCH_PAGE, pages_for
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.engine.scheduler import Scheduler
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.jobs.assembly import build_load_balancer
from nvfp4_rl.jobs.planning import cache_tokens
from nvfp4_rl.rollout.episodes import Assignment
from tests.data.files import PLAIN
from tests.processes import TINY

STOP = 99


class Simulation:
    def __init__(self, pages, max_batch, budget, runs_ahead=False):
        self.runs_ahead, self.ahead, self.drafts = runs_ahead, None, 0
        self.scheduler, self.max_batch, self.budget = (
            Scheduler(CacheManager(pages * PAGE), max_batch),
            max_batch,
            budget,
        )
        self.cache = [[None] * PAGE for _ in range(pages + 1)]
        self.version, self.finished = 0, []

    @property
    def busy(self):
        return self.scheduler.running or self.scheduler.waiting

    def keys(self, tokens):
        keys = [self.version]
        for token in tokens:
            keys.append(hash((keys[-1], token)))
        return keys[1:]

    def step(self):
        step = self.ahead or self.with_drafts(self.scheduler.schedule(self.budget), 0)
        self.ahead = self.scheduler.schedule_ahead(step) if self.runs_ahead else None
        if self.ahead:
            self.with_drafts(self.ahead, step.drafts)
        assert step.work and len(self.scheduler.running) <= self.max_batch
        assert step.tokens == sum(work.queries for work in step.work) <= max(self.budget, len(step.work))
        for target, content in [(target, list(self.cache[source])) for source, target in step.copies]:
            self.cache[target] = content
        guesses = {work.completion: guessed(work.completion)[: step.drafts] for work in step.work}
        expected = [self.keys(work.completion.tokens[: work.end] + guesses[work.completion]) for work in step.work]
        written = set()
        for work, keys in zip(step.work, expected, strict=True):
            for place in range(work.start, len(keys)):
                page, offset = work.pages[place // PAGE], place % PAGE
                assert page != SCRATCH_PAGE and (page, offset) not in written
                written.add((page, offset))
                self.cache[page][offset] = keys[place]
        for work, keys in zip(step.work, expected, strict=True):
            assert [key for page in work.pages for key in self.cache[page]][: len(keys)] == keys
        accepted = {work.completion: 0 for work in step.work if work.extends}
        for completion in accepted:
            for draft in (*guesses[completion], None):
                stops = completion.index == 3 and len(completion.response) == 34
                completion.add(STOP if stops else completion.index % 2, 0.0, self.version)
                if completion.finished or completion.tokens[-1] != draft:
                    break
                accepted[completion] += 1
        self.scheduler.accept_drafts(accepted, self.ahead)
        for completion in accepted:
            if completion.finished:
                self.scheduler.remove(completion)
                self.finished.append(completion)
        if not self.scheduler.running:
            self.ahead = None

    def with_drafts(self, step, pending):
        if step.only_decodes and self.drafts and self.scheduler.reserve_beyond(step, self.drafts + pending):
            step.drafts = self.drafts
        return step

    def update(self):
        if self.ahead:
            self.scheduler.take_back(self.ahead)
            self.ahead = None
        self.version += 1
        self.scheduler.cache.forget()
        self.scheduler.preempt_all()


def guessed(completion):
    """They are right up to a place that moves."""
    right = len(completion.tokens) % 5
    return [completion.index % 2] * right + [7] + [completion.index % 2] * 6


SIZES = st.sampled_from([1, 2, 30, 63, 64, 65, 66, 128, 129])
BUDGETS = st.sampled_from([1, 7, 64, 100, 8192])
EVENTS = st.tuples(st.sampled_from(["new", "turn", "steps", "steps", "update"]), SIZES, st.integers(1, 4), SIZES)


@given(
    st.lists(EVENTS, max_size=14),
    st.integers(5, 12),
    st.integers(1, 6),
    BUDGETS,
    st.booleans(),
    st.sampled_from([0, 2, 7]),
)
@settings(max_examples=300)
def test_no_schedule_reads_a_wrong_key_or_leaks_a_page(events, pages, max_batch, budget, runs_ahead, drafts):
    simulation, completions = Simulation(pages, max_batch, budget, runs_ahead), []
    simulation.drafts = drafts
    for kind, length, samples, new in events:
        earlier = simulation.finished[-1].tokens[: 60 * samples] if kind == "turn" and simulation.finished else []
        if kind in ("new", "turn"):
            prompt = (earlier + [samples % 2] * length)[:190]
            completions += simulation.scheduler.add(Request(prompt, list(range(samples)), new, stop_tokens={STOP}))
        elif kind == "update":
            simulation.update()
        else:
            for _ in range(length):
                if simulation.busy:
                    simulation.step()
    while simulation.busy:
        simulation.step()
    for completion in completions:
        most = completion.request.max_tokens
        assert len(completion.response) == (min(most, 35) if completion.index == 3 else most)
    assert simulation.scheduler.cache.pages.unused == pages


def test_a_step_in_which_one_newcomer_reads_the_key_that_another_writes_has_no_graph():
    simulation, prompt = Simulation(pages=9, max_batch=2, budget=500), [5] * (2 * PAGE - 1)
    simulation.scheduler.add(Request(prompt, [0], 1))
    simulation.step()
    for longer in ([6], [6, 7]):
        simulation.scheduler.add(Request(prompt + longer, [0], 1))
    step = simulation.scheduler.schedule(500)
    assert [work.queries for work in step.work] == [1, 1] and not step.only_decodes


def test_decoding_goes_on_beside_a_long_prompts_chunks():
    simulation = Simulation(pages=9, max_batch=2, budget=101)
    [early] = simulation.scheduler.add(Request([5], [0], 9))
    simulation.step()
    [late] = simulation.scheduler.add(Request([7] * 300, [0], 9))
    for _ in range(3):
        assert not late.response
        simulation.step()
    assert (len(early.response), len(late.response)) == (4, 1)


def test_unused_pages_go_least_recently_used_and_last_of_a_sequence_first():
    simulation = Simulation(pages=4, max_batch=1, budget=8192)

    def prefilled(token, length):
        [completion] = simulation.scheduler.add(Request([token] * length, [0], 1))
        simulation.step()
        return completion.prefilled

    assert [prefilled(1, 128), prefilled(2, 128), prefilled(3, 64), prefilled(1, 128)] == [128, 128, 64, 64]


def test_it_runs_ahead_while_a_request_waits_for_pages():
    simulation = Simulation(pages=2, max_batch=4, budget=8192, runs_ahead=True)
    first, second = (simulation.scheduler.add(Request([token] * 70, [0], 5))[0] for token in (1, 2))
    simulation.step()
    assert simulation.ahead and list(simulation.scheduler.waiting) == [second]
    for _ in range(5):
        simulation.step()
    assert (len(first.response), len(second.response)) == (5, 1)


def test_a_step_ahead_that_lacks_a_page_takes_none():
    simulation = Simulation(pages=3, max_batch=4, budget=8192, runs_ahead=True)
    for token in (1, 2):
        simulation.scheduler.add(Request([token] * PAGE, [0], 5))
    simulation.step()
    assert (len(simulation.scheduler.running), simulation.ahead, simulation.scheduler.cache.pages.unused) == (
        2,
        None,
        1,
    )


def test_a_request_for_no_tokens_is_refused():
    with pytest.raises(UserError, match="its limit is 0"):
        Scheduler(CacheManager(2 * PAGE), max_batch=4).add(Request([1], [0], 0))


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(UserError, match=r"129 tokens of cache, and rollout\.cache_tokens gives 128"):
        Scheduler(CacheManager(2 * PAGE), max_batch=4).add(Request([1] * 100, [0], 30))


@given(st.integers(1, 600), st.integers(1, 70), st.sampled_from([1, 2, 4]), st.sampled_from([2, 4, 8]), st.data())
def test_the_default_cache_holds_a_samplers_share_of_a_step(prompt_limit, response_limit, ranks, samples, data):
    limits = [f"data.max_prompt_tokens={prompt_limit}", f"rollout.max_tokens={response_limit}"]
    recipe = load_recipe(TINY, [*limits, f"rollout.samples={samples}", f"launch.processes={ranks}"])
    prompts = [letter * data.draw(st.integers(1, prompt_limit)) for letter in "abcd"]
    assignments = [
        Assignment(n, Problem(prompt), samples, 1.0, 0, origin=SetSpec()) for n, prompt in enumerate(prompts)
    ]
    for shards in build_load_balancer(recipe, PLAIN, ranks).assign(assignments):
        simulation = Simulation(pages_for(cache_tokens(recipe)), recipe.rollout.max_batch, 8192)
        for shard in shards:
            simulation.scheduler.add(Request(list(shard.problem.prompt.encode()), list(shard.to_play), response_limit))
        for _ in range(response_limit + 1):
            if simulation.busy:
                simulation.step()
        assert (len(simulation.finished), simulation.scheduler.preemptions) == (4 * samples // ranks, 0)
