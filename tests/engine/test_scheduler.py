"""The scheduler against a cache that holds, in each slot, all the tokens that its key would depend on."""

from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.data.sets import SetSpec
from nvfp4_rl.engine.cache import CacheManager
from nvfp4_rl.engine.limits import CacheSizes, Limits
from nvfp4_rl.engine.pages import SCRATCH_PAGE, pages_for
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.engine.scheduler import Scheduler
from nvfp4_rl.engine.snapshots import SCRATCH_SLOT
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.mixers import PAGE, Paged, Recurrent
from nvfp4_rl.jobs.assembly import build_load_balancer
from nvfp4_rl.jobs.planning import cache_tokens
from nvfp4_rl.rollout.episodes import Assignment
from tests.data.files import PLAIN
from tests.processes import TINY

STOP = 99


PAGED = Paged(1, 1, 1)
KINDS = {
    "paged": [PAGED],
    "windows": [PAGED, Paged(1, 1, 1, window=70)],
    "narrow windows": [PAGED, Paged(1, 1, 1, window=2)],
    "recurrent": [PAGED, Recurrent((1, 1, 1), 1, taps=4)],
}


class Simulation:
    def __init__(self, pages, max_batch, budget, runs_ahead=False, drafts=0, kind="paged", sequences=None):
        self.runs_ahead, self.ahead, self.drafts = runs_ahead, None, drafts
        self.max_batch, self.budget, self.state = max_batch, budget, KINDS[kind][-1]
        # With a small cache, windows would get no pool of their own.
        limits = Limits(max_batch, 0, 1 << 20, budget, drafts, sequences)
        self.sizes = limits.cache_sizes(KINDS[kind], has_drafter=True)._replace(pages=pages)
        self.scheduler = Scheduler(CacheManager(self.sizes), max_batch)
        self.cache, self.windows = ([[None] * PAGE for _ in range(n + 1)] for n in (pages, self.sizes.window_pages))
        self.slots = [{} for _ in range(self.sizes.slots + 1)]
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
            followed = [step.work[row].completion for row in self.ahead.earlier_rows]
            assert followed == [work.completion for work in self.ahead.work]
        assert step.work and len(self.scheduler.running) <= self.max_batch
        assert step.tokens == sum(work.queries for work in step.work) <= max(self.budget, len(step.work))
        copy(self.cache, step.copies.pages)
        copy(self.windows, step.copies.window_pages)
        copy(self.slots, step.copies.slots)
        guesses = {work.completion: guessed(work.completion)[: step.drafts] for work in step.work}
        expected = [self.keys(work.completion.tokens[: work.end] + guesses[work.completion]) for work in step.work]
        attend(self.cache, [work.place.pages for work in step.work], step.work, expected, window=1 << 30)
        if self.sizes.window_pages:
            attend(
                self.windows, [work.place.window_pages for work in step.work], step.work, expected, self.state.window
            )
        if self.sizes.slots:
            self.recur(step.work, expected)
        copy(self.slots, step.copies.snapshots)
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
            self.drop_the_step_ahead()

    def recur(self, works, expected):
        """A slot's matrices hold the key of the last token that they have absorbed."""
        recent = self.state.recent_tokens(self.drafts)
        assert len({work.place.slot for work in works} - {SCRATCH_SLOT}) == len(works)
        for work, keys in zip(works, expected, strict=True):
            _, _, number, absorbed, settled = work.place
            slot = self.slots[number]
            assert absorbed <= work.start < absorbed + recent and absorbed <= settled <= len(keys)
            assert not absorbed or slot["matrices"] == keys[absorbed - 1]
            for place in range(max(absorbed - self.state.taps + 1, 0), work.start):
                assert slot[place % recent] == keys[place]
            slot |= {place % recent: keys[place] for place in range(work.start, len(keys))}
            slot["matrices"] = keys[settled - 1]

    def drop_the_step_ahead(self):
        """The device runs it all the same, and may have kept more drafts than the host did."""
        ahead, self.ahead = self.ahead, None
        if ahead and self.sizes.slots:
            self.recur(ahead.work, [self.keys(work.completion.tokens[: work.end]) for work in ahead.work])
            for work in ahead.work:
                for place in range(work.end, work.place.settled + 2 * self.drafts + 1):
                    self.slots[work.place.slot][place % self.state.recent_tokens(self.drafts)] = None

    def with_drafts(self, step, pending):
        if step.only_decodes and self.drafts and self.scheduler.reserve_beyond(step.work, self.drafts + pending):
            step.drafts = self.drafts
        # A launch copies the tables, before the next step takes pages out of them.
        step.work = [work._replace(place=deepcopy(work.place)) for work in step.work]
        return step

    def update(self):
        if self.ahead:
            self.scheduler.take_back(self.ahead)
            self.ahead = None
        self.version += 1
        self.scheduler.cache.forget()
        self.scheduler.preempt_all()


def copy(parts, sources):
    for target, content in [(target, parts[source].copy()) for target, source in sources.items()]:
        parts[target] = content


def attend(cache, tables, works, expected, window):
    written = set()
    for table, work, keys in zip(tables, works, expected, strict=True):
        for place in range(work.start, len(keys)):
            page, offset = table[place // PAGE], place % PAGE
            assert page != SCRATCH_PAGE and (page, offset) not in written
            written.add((page, offset))
            cache[page][offset] = keys[place]
    for table, work, keys in zip(tables, works, expected, strict=True):
        first = max(work.start + 1 - window, 0)
        assert [key for page in table for key in cache[page]][first : len(keys)] == keys[first:]


def guessed(completion):
    """They are right up to a place that moves."""
    right = len(completion.tokens) % 5
    return [completion.index % 2] * right + [7] + [completion.index % 2] * 6


SIZES = st.sampled_from([1, 2, 30, 63, 64, 65, 66, 128, 129])
BUDGETS = st.sampled_from([1, 7, 64, 100, 8192])
EVENTS = st.tuples(st.sampled_from(["new", "turn", "steps", "steps", "update"]), SIZES, st.integers(1, 4), SIZES)


@pytest.mark.parametrize("kind", KINDS)
@given(
    st.lists(EVENTS, max_size=14),
    st.integers(5, 12),
    st.integers(1, 6),
    BUDGETS,
    st.booleans(),
    st.sampled_from([0, 2, 7]),
    st.integers(1, 8),
)
@settings(max_examples=150)
def test_no_schedule_reads_a_wrong_key_or_leaks_a_page(
    kind, events, pages, max_batch, budget, runs_ahead, drafts, sequences
):
    simulation, completions = Simulation(pages, max_batch, budget, runs_ahead, drafts, kind, sequences), []
    for event, length, samples, new in events:
        earlier = simulation.finished[-1].tokens[: 60 * samples] if event == "turn" and simulation.finished else []
        if event in ("new", "turn"):
            prompt = (earlier + [samples % 2] * length)[:190]
            completions += simulation.scheduler.add(Request(prompt, list(range(samples)), new, stop_tokens={STOP}))
        elif event == "update":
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
    cache = simulation.scheduler.cache
    assert cache.pages.unused == pages
    assert (cache.windows.pages.unused if cache.windows else 0) == simulation.sizes.window_pages
    assert (cache.snapshots.unused if cache.snapshots else 0) == simulation.sizes.slots


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("drafts", [0, 7])
def test_a_prompts_samples_and_a_later_turn_compute_only_what_is_new(kind, drafts):
    simulation = Simulation(pages=40, max_batch=3, budget=100, runs_ahead=True, drafts=drafts, kind=kind)
    prompt, prefilled = list(range(300)), []
    for seeds in ([0, 1, 2], [0]):
        group = simulation.scheduler.add(Request(prompt, seeds, 150))
        while simulation.busy:
            simulation.step()
        prompt = [*group[-1].tokens, 5, 6]
        prefilled.append([completion.prefilled for completion in group])
    assert prefilled == [[300, 1, 1], [3]]


def test_a_window_holds_few_pages_however_long_its_sequence_grows():
    simulation = Simulation(pages=40, max_batch=1, budget=PAGE, kind="windows", sequences=1)
    [completion] = simulation.scheduler.add(Request([5] * 20 * PAGE, [0], 2 * PAGE))
    while simulation.busy:
        simulation.step()
    assert (completion.finished, simulation.sizes.window_pages) == (True, 5)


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


def test_it_still_runs_ahead_once_a_sequence_has_stopped():
    simulation = Simulation(pages=9, max_batch=5, budget=8192, runs_ahead=True)
    group = simulation.scheduler.add(Request([5], list(range(5)), 50, stop_tokens={STOP}))
    while not group[3].stopped:
        simulation.step()
    simulation.step()
    assert simulation.ahead.earlier_rows == [0, 1, 2, 4]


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
        Scheduler(CacheManager(CacheSizes(pages=2)), max_batch=4).add(Request([1], [0], 0))


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(UserError, match=r"129 tokens of cache, and rollout\.cache_tokens gives 128"):
        Scheduler(CacheManager(CacheSizes(pages=2)), max_batch=4).add(Request([1] * 100, [0], 30))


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
