"""One episode on its sampler: the conversations of its seats, and what they sampled."""

import pickle
from dataclasses import dataclass, field
from random import Random
from zlib import crc32

from nvfp4_rl.data.chat import Chat, with_system_prompt
from nvfp4_rl.data.conversation import Conversation
from nvfp4_rl.endpoint.clients import Agents
from nvfp4_rl.engine.requests import Completion, Request
from nvfp4_rl.engine.rules import Rules
from nvfp4_rl.envs.environments import POLICY, Turn
from nvfp4_rl.errors import UserError
from nvfp4_rl.rollout.episodes import Assignment, Recording, Trajectory

_MAX_TURNS_WITHOUT_ROOM = 1000


@dataclass(eq=False)
class Seats:
    assignment: Assignment
    sample: int
    chat: Chat
    rules: Rules
    openings: dict[bytes, Conversation] = field(default_factory=dict)  # its group's, so that each is tokenized once
    recordings: dict[str, Recording] = field(default_factory=dict)
    _conversations: dict[str, Conversation] = field(default_factory=dict)
    _asking: tuple[str, Conversation] = field(init=False)  # the seat that waits for a reply
    _tool_calls: int = 0
    _turns_without_room: int = 0

    def __post_init__(self) -> None:
        assignment = self.assignment
        self.seed = f"{assignment.seed} {assignment.evaluating} {assignment.number} {self.sample}"
        self._seeds = Random(f"sampler {self.seed}")
        self._group = crc32(repr(assignment.key).encode()) >> 1

    @property
    def sampled(self) -> int:
        return sum(each.trajectory.loss_tokens for each in self.recordings.values())

    def request_for(self, turn: Turn) -> Request | None:
        """Return None for a seat that has no room left."""
        asking = self._extended(turn) if turn.seat in self._conversations else self._opened(turn)
        self._asking = turn.seat, asking
        recording = self._recording(turn.seat)
        if len(asking.tokens) < self.rules.max_length:
            sampling = self.rules.sampling(self.assignment.temperature)
            return self.rules.request(asking, [self._seeds.getrandbits(63)], sampling, self._group)
        self._turns_without_room += 1
        if self._turns_without_room >= _MAX_TURNS_WITHOUT_ROOM:
            raise UserError("an episode goes on for ever although rollout.max_episode_tokens leaves it no room.")
        recording.trajectory.truncated = True
        return None

    def add(self, completion: Completion) -> Conversation:
        """Record the reply to the last request, and return the conversation that ends with it."""
        seat, asking = self._asking
        conversation = self._conversations[seat] = asking.replied(completion.response, self._tool_calls)
        reply = conversation.reply
        reply.truncated = not completion.stopped
        self._tool_calls += len(reply.tool_calls)
        self._record(seat, completion, reply, reply.truncated)
        return conversation

    def agents(self, max_replies: int) -> Agents:
        """Return the endpoint's client for this episode."""
        assignment = self.assignment
        return Agents(
            rules=self.rules,
            temperature=assignment.temperature,
            system_prompt=assignment.origin.system_prompt,
            variables=assignment.problem.template_kwargs,
            group=self._group,
            seed=self.seed,
            max_replies=max_replies,
        )

    def add_replies_of(self, agents: Agents) -> None:
        for seat in sorted(agents.seats, key=lambda seat: (seat != POLICY, seat)):
            self._recording(seat).trajectory.truncated |= agents.ran_out
        for seat, completion, text, is_truncated in agents.replies():
            self._record(seat, completion, text, is_truncated)

    def _opened(self, turn: Turn) -> Conversation:
        origin, limit = self.assignment.origin, self.rules.max_length
        messages = with_system_prompt(turn.prompt, None if self.recordings else origin.system_prompt)
        variables = self.assignment.problem.template_kwargs
        needs_calls = origin.scoring.environment is not None
        key = pickle.dumps((messages, turn.tools))  # equal messages may still differ in `extra`
        asking = self.openings[key] = self.openings.get(key) or Conversation.open(
            self.chat, messages, turn.tools, variables, limit, needs_calls=needs_calls
        )
        if not 0 < (length := len(asking.tokens)) < limit:
            found = f"{length} tokens{' or more' if length else ''}"
            allowed = f"1 to {limit - 1}, by rollout.max_episode_tokens"
            raise UserError(f"the first turn of seat '{turn.seat}' has {found}; it may have {allowed}.")
        return asking

    def _extended(self, turn: Turn) -> Conversation:
        earlier = self._conversations[turn.seat]
        if turn.tools and list(turn.tools) != list(earlier.tools):
            raise UserError(f"seat '{turn.seat}' has other tools than in its first turn, which fixes them.")
        return earlier.extended(turn.prompt, self.rules.max_length)

    def _recording(self, seat: str) -> Recording:
        if seat not in self.recordings:
            self.recordings[seat] = Recording(Trajectory(seat, self.sample, opened=not self.recordings))
        return self.recordings[seat]

    def _record(self, seat: str, completion: Completion, text: str, is_truncated: bool) -> None:
        recording = self.recordings[seat]
        recording.add(completion)
        recording.trajectory.truncated |= is_truncated
        if self.assignment.evaluating or self.assignment.keeps_replies:
            recording.payload.replies.append(text)
