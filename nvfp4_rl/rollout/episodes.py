"""Playing episodes on a sampler. Many run at once, and each turn joins the batch as soon as it is ready."""

import inspect
import math
import signal
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from random import Random

import numpy as np

from nvfp4_rl.data.chat import Chat
from nvfp4_rl.engine.requests import Completion, Request
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.envs.environments import Environment, Turn
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.errors import UserError

_MAX_TURNS_WITHOUT_ROOM = 1000


@dataclass(frozen=True)
class Assignment:
    """One problem, to be played several times. `seed` and `number` decide all that is random in it."""

    number: int
    problem: Problem
    samples: int
    temperature: float
    seed: int
    evaluating: bool = False


@dataclass(frozen=True)
class Rules:
    """How episodes are played, in training or in evaluation."""

    environment: Environment
    max_tokens: int  # of one reply
    max_length: int  # of all that one seat sees and says


@dataclass
class Trajectory:
    """One seat's side of one episode."""

    seat: str
    tokens: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)  # the places in `tokens` that the policy chose
    logprobs: list[float] = field(default_factory=list)  # for each of those
    versions: list[int] = field(default_factory=list)  # for each of those
    routes: list[np.ndarray] = field(default_factory=list)
    longest_reply: int = 0
    truncated: bool = False
    reward: float = math.nan
    opened: bool = True  # whether it had the episode's first turn

    def add(self, completion: Completion) -> None:
        self.sampled += range(len(completion.request.prompt), len(completion.tokens))
        self.logprobs += completion.logprobs
        self.versions += completion.versions
        self.routes += completion.routes[len(self.routes) :]
        self.tokens = completion.tokens
        self.longest_reply = max(self.longest_reply, len(completion.logprobs))
        self.truncated |= not completion.stopped


@dataclass
class Group:
    assignment: Assignment
    trajectories: list[Trajectory]

    def by_seat(self) -> list[list[Trajectory]]:
        seats = dict.fromkeys(trajectory.seat for trajectory in self.trajectories)
        return [[trajectory for trajectory in self.trajectories if trajectory.seat == seat] for seat in seats]

    @property
    def uniform(self) -> bool:
        return all(len({trajectory.reward for trajectory in seat}) == 1 for seat in self.by_seat())


class _Episode:
    def __init__(self, assignment: Assignment, sample: int, rules: Rules) -> None:
        self.assignment = assignment
        self.rules = rules
        self.finished = False
        key = f"{assignment.seed} {assignment.evaluating} {assignment.number} {sample}"
        self.seeds = Random(f"sampler {key}")
        with _running_users_code(assignment.problem):
            self.game = rules.environment(assignment.problem, Random(key))
        if not inspect.isgenerator(self.game):
            raise UserError("data.environment must be a generator function: one that yields Turn objects.")
        self.seats: dict[str, Trajectory] = {}
        self.turn = Turn("")  # the one that waits for its reply

    def finish(self, rewards: object) -> None:
        self.finished = True
        if not self.seats:
            raise UserError("the environment ended an episode without giving the policy a turn.")
        for seat, trajectory in self.seats.items():
            reward = rewards.get(seat) if isinstance(rewards, Mapping) else None
            if not isinstance(reward, Real | np.bool_) or not math.isfinite(reward):
                raise UserError(
                    f"seat '{seat}' needs a finite number as its reward, and the episode returned {rewards!r} "
                    f"for the problem {self.assignment.problem.prompt!r:.200}."
                )
            trajectory.reward = float(reward)


class EpisodeRunner:
    def __init__(self, sampler: Sampler, chat: Chat, rules: Mapping[bool, Rules]) -> None:
        """`rules` are by `Assignment.evaluating`. A fault in an episode is a `UserError`, which ends all playing."""
        self.sampler = sampler
        self._chat = chat
        self._rules = rules
        self._groups: dict[Assignment, list[_Episode]] = {}
        self._waiting: dict[Completion, _Episode] = {}
        self._finished: list[Group] = []

    @property
    def busy(self) -> bool:
        return bool(self._groups or self._finished)

    def start(self, assignment: Assignment) -> None:
        rules = self._rules[assignment.evaluating]
        self._groups[assignment] = [_Episode(assignment, n, rules) for n in range(assignment.samples)]
        self._continue([(episode, None) for episode in self._groups[assignment]])

    def step(self) -> list[Group]:
        """Advance by one token, and return the groups that are now complete."""
        replies: list[tuple[_Episode, str | None]] = []
        for completion in self.sampler.step() if self.sampler.busy else []:
            episode = self._waiting.pop(completion)
            episode.seats[episode.turn.seat].add(completion)
            replies.append((episode, self._chat.reply_to(episode.turn.messages, completion.response)))
        self._continue(replies)
        finished = self._finished
        self._finished = []
        return finished

    def _continue(self, replies: list[tuple[_Episode, str | None]]) -> None:
        sharing: dict[tuple[float, int, tuple[int, ...]], list[_Episode]] = defaultdict(list)
        for episode, reply in replies:
            assignment = episode.assignment
            rules = episode.rules
            with _running_users_code(assignment.problem):
                prompt = self._next_prompt(episode, reply)
            if prompt:
                room = min(rules.max_tokens, rules.max_length - len(prompt))
                sharing[assignment.temperature, room, tuple(prompt)].append(episode)
            elif all(other.finished for other in self._groups[assignment]):
                seats = [seat for other in self._groups.pop(assignment) for seat in other.seats.values()]
                self._finished.append(Group(assignment, seats))
        for (temperature, room, tokens), episodes in sharing.items():
            seeds = [episode.seeds.getrandbits(63) for episode in episodes]
            request = Request(list(tokens), seeds, room, temperature, self._chat.stop_tokens)
            self._waiting.update(zip(self.sampler.submit(request), episodes, strict=True))

    def _next_prompt(self, episode: _Episode, reply: str | None) -> list[int] | None:
        """Run the environment up to its next turn. A seat that has no room left gives empty replies."""
        limit = episode.rules.max_length
        for _ in range(_MAX_TURNS_WITHOUT_ROOM):
            try:
                turn = episode.game.send(reply)  # type: ignore[arg-type]
            except StopIteration as end:
                episode.finish(end.value)
                return None
            if not isinstance(turn, Turn):
                raise UserError(f"an environment must yield nvfp4_rl.Turn objects, not {turn!r:.200}.")
            episode.turn = turn
            seat = episode.seats.setdefault(turn.seat, Trajectory(turn.seat, opened=not episode.seats))
            if seat.tokens:
                prompt = seat.tokens + self._chat.continuation(turn.messages, seat.tokens[-1])
            elif not 0 < len(prompt := self._chat.opening(turn.messages)) < limit:
                allowed = f"1 to {limit - 1}, by rollout.max_episode_tokens"
                raise UserError(
                    f"the first turn of seat '{turn.seat}' has {len(prompt)} tokens; it may have {allowed}."
                )
            if len(prompt) < limit:
                return prompt
            seat.truncated = True
            reply = ""
        raise UserError("an episode goes on for ever although rollout.max_episode_tokens leaves it no room.")


@contextmanager
def _running_users_code(problem: Problem) -> Iterator[None]:
    """Make whatever it raises a `UserError`. Even `sys.exit(0)` must not pass for the end of the run."""
    try:
        yield
    except UserError:
        raise
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            raise  # it may be a real Ctrl-C
        details = "".join(traceback.format_exception(error)).rstrip()
        raise UserError(
            f"the reward or environment failed on the problem {problem.prompt!r:.200}:\n{details}"
        ) from None
