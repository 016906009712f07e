"""Playing episodes on a sampler. Many run at once, and each turn joins the batch as soon as it is ready.

Rewards and environments run in workers. An episode's seeds are its own, so the order of their answers changes nothing.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from random import Random
from zlib import crc32

from nvfp4_rl.data.chat import Chat, with_system_prompt
from nvfp4_rl.data.conversation import Conversation
from nvfp4_rl.engine.requests import Completion, Request, SamplingParams
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.envs.conventions import Response, RewardContext
from nvfp4_rl.envs.environments import Turn
from nvfp4_rl.envs.problem import Reply
from nvfp4_rl.envs.results import Result, Unscored
from nvfp4_rl.envs.workers.calls import Abandon, Answer, Begin, Failure, Lost, Resume, Score
from nvfp4_rl.envs.workers.pool import Workers
from nvfp4_rl.errors import UserError
from nvfp4_rl.rollout.episodes import Assignment, Group, Recording, Trajectory

_MAX_TURNS_WITHOUT_ROOM = 1000
_IDLE_SECONDS = 0.01  # with nothing to decode, before the caller may look for signals and new weights


@dataclass(frozen=True)
class Rules:
    """How episodes are played, in training or in evaluation."""

    max_tokens: int  # of one reply
    max_length: int  # of all that one seat sees and says
    top_k: int | None = None
    top_p: float | None = None
    records_sets: bool = False  # that top-k and top-p keep, for the trainer

    def sampling(self, temperature: float) -> SamplingParams:
        return SamplingParams(temperature, self.top_k, self.top_p, self.records_sets)


@dataclass(eq=False)
class _Episode:
    assignment: Assignment
    sample: int
    peers: list["_Episode"]  # its group, itself included
    seeds: Random
    name: int = 0  # that its worker knows it by
    seats: dict[str, Recording] = field(default_factory=dict)
    conversations: dict[str, Conversation] = field(default_factory=dict)  # by seat
    turn: Turn = field(default_factory=lambda: Turn(""))  # the one that waits for its reply
    asking: Conversation = field(init=False)
    tool_calls: int = 0
    turns_without_room: int = 0
    response: Response | None = None  # for a reward
    finished: bool = False
    failure: str | None = None

    @property
    def has_environment(self) -> bool:
        return self.assignment.origin.scoring.environment is not None


class EpisodeRunner:
    def __init__(
        self,
        sampler: Sampler,
        chat: Chat,
        workers: Workers,
        training: Rules,
        evaluation: Rules,
        steps: int,
        skip_failures: bool = False,
    ) -> None:
        """A failure of the user's code is a `UserError`, unless `skip_failures` leaves its episode out."""
        self.sampler = sampler
        self._chat = chat
        self._workers = workers
        self._training = training
        self._evaluation = evaluation
        self._steps = steps
        self._skip_failures = skip_failures
        self._names = count()
        self._groups = 0
        self._decoding: dict[Completion, _Episode] = {}
        self._finished: list[Group] = []

    @property
    def busy(self) -> bool:
        return self._groups > 0

    def start(self, assignment: Assignment) -> None:
        if not self.busy:  # so that a resumed run's passes are those of an unbroken one
            self.sampler.scheduler.cache.forget()
        self._groups += 1
        peers: list[_Episode] = []
        peers += [_new_episode(assignment, sample, peers) for sample in assignment.to_play]
        for episode in peers:
            self._begin(episode)

    def step(self) -> list[Group]:
        """Run one pass of the sampler, or wait a moment for a worker. Return the groups that are now complete."""
        is_decoding = self.sampler.busy
        if not is_decoding:
            is_decoding = self.sampler.run_idle_step()
        for episodes, answer in self._workers.answers(0 if is_decoding else _IDLE_SECONDS):
            if episodes:
                self._take_answer(episodes, answer)
        for completion in self.sampler.step() if self.sampler.busy else []:
            self._take_completion(self._decoding.pop(completion), completion)
        finished = self._finished
        self._finished = []
        self._groups -= len(finished)
        return finished

    def close(self) -> None:
        self._workers.close()
        self.sampler.close()

    def _rules(self, episode: _Episode) -> Rules:
        return self._evaluation if episode.assignment.evaluating else self._training

    def _begin(self, episode: _Episode) -> None:
        assignment = episode.assignment
        if episode.has_environment:
            episode.name = next(self._names)
            seed = _seed_of(assignment, episode.sample)
            self._workers.submit([episode], Begin(episode.name, assignment.origin.scoring, assignment.problem, seed))
        else:
            self._take_turn(episode, Turn(assignment.problem.prompt, tools=assignment.problem.tools))

    def _take_answer(self, episodes: list[_Episode], answer: Answer) -> None:
        first = episodes[0]
        match answer:
            case Turn():
                try:
                    self._take_turn(first, answer)
                except UserError as error:
                    self._workers.submit([], Abandon(first.name))
                    self._fail(first, str(error))
            case Lost():
                again = _new_episode(first.assignment, first.sample, first.peers)
                first.peers[first.peers.index(first)] = again
                self._begin(again)
            case Failure():
                for episode in episodes:
                    self._fail(episode, answer.cause)
            case _:
                for episode, result in zip(episodes, answer, strict=True):
                    if isinstance(result, Unscored):
                        self._fail(episode, result.cause, is_fatal=False)
                    else:
                        self._reward(episode, result)

    def _take_turn(self, episode: _Episode, turn: Turn) -> None:
        """Ask the sampler for a reply. A seat that has no room left gives an empty one."""
        limit = self._rules(episode).max_length
        episode.turn = turn
        if seat := episode.seats.get(turn.seat):
            earlier = episode.conversations[turn.seat]
            if turn.tools and list(turn.tools) != list(earlier.tools):
                raise UserError(f"seat '{turn.seat}' has other tools than in its first turn, which fixes them.")
            episode.asking = earlier.extended(turn.prompt, limit)
        else:
            system_prompt = None if episode.seats else episode.assignment.origin.system_prompt
            messages = with_system_prompt(turn.prompt, system_prompt)
            variables = episode.assignment.problem.template_kwargs
            episode.asking = Conversation.open(self._chat, messages, turn.tools, variables, limit)
            if not 0 < len(prompt := episode.asking.tokens) < limit:
                found = f"{len(prompt)} tokens{' or more' if prompt else ''}"
                allowed = f"1 to {limit - 1}, by rollout.max_episode_tokens"
                raise UserError(f"the first turn of seat '{turn.seat}' has {found}; it may have {allowed}.")
            seat = Recording(Trajectory(turn.seat, episode.sample, opened=not episode.seats))
            episode.seats[turn.seat] = seat
        if len(episode.asking.tokens) < limit:
            self._submit(episode, episode.asking.tokens)
            return
        episode.turns_without_room += 1
        if episode.turns_without_room >= _MAX_TURNS_WITHOUT_ROOM:
            raise UserError("an episode goes on for ever although rollout.max_episode_tokens leaves it no room.")
        seat.trajectory.truncated = True
        self._resume(episode, Reply(), truncated=True)

    def _submit(self, episode: _Episode, prompt: list[int]) -> None:
        chat = self._chat
        rules = self._rules(episode)
        request = Request(
            prompt,
            seeds=[episode.seeds.getrandbits(63)],
            max_tokens=min(rules.max_tokens, rules.max_length - len(prompt)),
            sampling=rules.sampling(episode.assignment.temperature),
            stop_tokens=chat.stop_tokens,
            stop_rule=partial(chat.has_stop_string, thought=episode.asking.thought) if chat.stop_strings else None,
            group=crc32(repr(episode.assignment.key).encode()) >> 1,
        )
        [completion] = self.sampler.submit(request)
        self._decoding[completion] = episode

    def _take_completion(self, episode: _Episode, completion: Completion) -> None:
        seat = episode.seats[episode.turn.seat]
        seat.add(completion)
        conversation = episode.asking.replied(completion.response, episode.tool_calls)
        episode.conversations[episode.turn.seat] = conversation
        text = str(conversation.reply)
        if episode.assignment.evaluating:
            seat.payload.replies.append(text)
        if episode.has_environment:
            self._resume(episode, conversation.reply, truncated=not completion.stopped)
            return
        assignment = episode.assignment
        scoring = assignment.origin.scoring
        signature = self._workers.signature(scoring)
        plain = self._chat.reply(completion.response, conversation.thought, special_tokens=False)
        episode.response = Response(text, plain, completion.response, truncated=not completion.stopped)
        if signature.reads_prompt:
            prompt = list(completion.request.prompt)
            rendered = self._chat.tokenizer.decode(prompt, skip_special_tokens=False)
            episode.response = replace(episode.response, prompt=rendered, prompt_tokens=prompt)
        together = episode.peers if signature.batched else [episode]
        responses = [each.response for each in together if each.response]
        if len(responses) == len(together):
            context = RewardContext(assignment.origin.name, assignment.step, self._steps)
            problem = assignment.problem
            problem = replace(problem, prompt=with_system_prompt(problem.prompt, assignment.origin.system_prompt))
            seed = _seed_of(assignment, together[0].sample)
            self._workers.submit(together, Score(scoring, problem, responses, context, seed))

    def _resume(self, episode: _Episode, reply: Reply, truncated: bool) -> None:
        reply.truncated = truncated
        episode.tool_calls += len(reply.tool_calls)
        sampled = sum(seat.trajectory.loss_tokens for seat in episode.seats.values())
        seed = f"{_seed_of(episode.assignment, episode.sample)} {sampled}"
        self._workers.submit([episode], Resume(episode.name, reply, seed))

    def _reward(self, episode: _Episode, result: Result) -> None:
        for seat in episode.seats.values():
            seat.reward(result)
        self._finish(episode)

    def _fail(self, episode: _Episode, cause: str, is_fatal: bool = True) -> None:
        problem = episode.assignment.problem
        episode.failure = f"the reward or environment failed on the problem {problem.prompt!r:.200}:\n{cause}"
        if is_fatal and not self._skip_failures:
            raise UserError(episode.failure)
        self._finish(episode)

    def _finish(self, episode: _Episode) -> None:
        episode.finished = True
        if not all(peer.finished for peer in episode.peers):
            return
        group = Group(episode.assignment, [])
        for peer in episode.peers:
            group.add(peer.seats.values(), peer.failure)
        self._finished.append(group)


def _new_episode(assignment: Assignment, sample: int, peers: list[_Episode]) -> _Episode:
    return _Episode(assignment, sample, peers, Random(f"sampler {_seed_of(assignment, sample)}"))


def _seed_of(assignment: Assignment, sample: int) -> str:
    return f"{assignment.seed} {assignment.evaluating} {assignment.number} {sample}"
