"""Playing episodes on a sampler. Many run at once, and each turn joins the batch as soon as it is ready.

Rewards and environments run in workers. An episode's seeds are its own, so the order of their answers changes nothing.
"""

from dataclasses import dataclass, replace
from itertools import count

from nvfp4_rl.config.endpoint import Endpoint
from nvfp4_rl.data.chat import Chat, with_system_prompt
from nvfp4_rl.data.conversation import Conversation
from nvfp4_rl.endpoint.clients import Agents
from nvfp4_rl.endpoint.service import Service
from nvfp4_rl.engine.requests import Completion
from nvfp4_rl.engine.rules import Rules
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.envs.conventions import Response, RewardContext
from nvfp4_rl.envs.environments import POLICY, Turn
from nvfp4_rl.envs.problem import Reply
from nvfp4_rl.envs.results import Ending, Result, Unscored
from nvfp4_rl.envs.workers.calls import Abandon, Answer, Begin, Failure, Lost, Resume, Score
from nvfp4_rl.envs.workers.pool import Workers
from nvfp4_rl.errors import UserError
from nvfp4_rl.rollout.episodes import Assignment, Group
from nvfp4_rl.rollout.seats import Seats

_IDLE_SECONDS = 0.01  # with nothing to decode, before the caller may look for signals and new weights


@dataclass(eq=False)
class _Episode:
    seats: Seats
    peers: list["_Episode"]  # its group, itself included
    name: int  # that its worker knows it by
    agents: Agents | None = None  # while it has a key to the endpoint
    decoding: Completion | None = None  # for its turn
    response: Response | None = None  # for a reward
    finished: bool = False
    failure: str | None = None
    is_error: bool = True

    @property
    def assignment(self) -> Assignment:
        return self.seats.assignment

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
        endpoint: Endpoint | None = None,
    ) -> None:
        """A failure of the user's code is a `UserError`, unless `skip_failures` leaves its episode out.

        The endpoint listens only if there is an async environment to use it.
        """
        self.sampler = sampler
        self._chat = chat
        self._workers = workers
        self._training = training
        self._evaluation = evaluation
        self._steps = steps
        self._skip_failures = skip_failures
        self._endpoint = endpoint or Endpoint()
        vocabulary = sampler.model.blueprint.spec.vocabulary
        self._service = Service(sampler, chat, vocabulary, self._endpoint) if workers.may_have_agents else None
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
        for sample in assignment.to_play:
            peers.append(self._new_episode(assignment, sample, peers))
        for episode in peers:
            self._begin(episode)

    def step(self) -> list[Group]:
        """Run one pass of the sampler, or wait a moment for a worker. Return the groups that are now complete."""
        is_decoding = self.sampler.busy or self.sampler.run_idle_step()
        for episodes, answer in self._workers.answers(0 if is_decoding else _IDLE_SECONDS):
            if not episodes[0].finished:
                self._take_answer(episodes, answer)
        if self._service:
            self._service.admit()
        for completion in self.sampler.step() if self.sampler.busy else []:
            if episode := self._decoding.pop(completion, None):
                self._take_completion(episode, completion)
            elif self._service:
                self._service.finish(completion)
        finished = self._finished
        self._finished = []
        self._groups -= len(finished)
        return finished

    def pause(self) -> None:
        """Stop the agents' timeouts until the next `step`, since nothing answers them meanwhile."""
        if self._service:
            self._service.pause()

    def close(self) -> None:
        self._workers.close()
        if self._service:
            self._service.close()
        self.sampler.close()

    def _new_episode(self, assignment: Assignment, sample: int, peers: list[_Episode]) -> _Episode:
        rules = self._evaluation if assignment.evaluating and not assignment.has_training_rules else self._training
        if assignment.max_tokens:
            rules = replace(rules, max_tokens=assignment.max_tokens)
        openings = peers[0].seats.openings if peers else {}
        return _Episode(Seats(assignment, sample, self._chat, rules, openings), peers, next(self._names))

    def _begin(self, episode: _Episode, is_suspect: bool = False) -> None:
        problem, scoring = episode.assignment.problem, episode.assignment.origin.scoring
        if not episode.has_environment:
            self._take_turn(episode, Turn(problem.prompt, tools=problem.tools))
            return
        call = Begin(episode.name, scoring, problem, episode.seats.seed, is_suspect=is_suspect)
        if self._service and self._workers.signature(scoring).is_async:
            episode.agents = episode.seats.agents(self._endpoint.max_replies)
            call = replace(call, access=self._service.open(episode.agents))
        self._workers.submit([episode], call, episode.agents.stopwatch if episode.agents else None)

    def _take_answer(self, episodes: list[_Episode], answer: Answer) -> None:
        first = episodes[0]
        match answer:
            case Turn() | Ending():
                try:
                    if isinstance(answer, Turn):
                        self._take_turn(first, answer)
                    else:
                        self._stop_sampling(first)
                        self._reward(first, answer.result(first.seats.recordings))
                except UserError as error:
                    self._workers.submit(episodes, Abandon(first.name))
                    self._fail(first, str(error))
            case Lost():
                self._stop_sampling(first)
                again = self._new_episode(first.assignment, first.seats.sample, first.peers)
                first.peers[first.peers.index(first)] = again
                self._begin(again, answer.is_suspect)
            case Failure():
                for episode in episodes:
                    self._fail(episode, answer.cause)
            case _:
                for episode, result in zip(episodes, answer, strict=True):
                    if isinstance(result, Unscored):
                        self._fail(episode, result.cause, is_error=False)
                    else:
                        self._reward(episode, result)

    def _take_turn(self, episode: _Episode, turn: Turn) -> None:
        """Ask the sampler for a reply. A seat that has no room left gives an empty one."""
        if request := episode.seats.request_for(turn):
            [episode.decoding] = self.sampler.submit(request)
            self._decoding[episode.decoding] = episode
        else:
            empty = Reply()
            empty.truncated = True
            self._resume(episode, empty)

    def _take_completion(self, episode: _Episode, completion: Completion) -> None:
        episode.decoding = None
        conversation = episode.seats.add(completion)
        if episode.has_environment:
            self._resume(episode, conversation.reply)
        elif episode.assignment.origin.scoring.rewards:
            self._score(episode, completion, conversation)
        else:
            self._reward(episode, Result({POLICY: 0.0}, {}))

    def _resume(self, episode: _Episode, reply: Reply) -> None:
        self._workers.submit([episode], Resume(episode.name, reply, f"{episode.seats.seed} {episode.seats.sampled}"))

    def _score(self, episode: _Episode, completion: Completion, conversation: Conversation) -> None:
        assignment = episode.assignment
        scoring = assignment.origin.scoring
        signature = self._workers.signature(scoring)
        plain = self._chat.reply(completion.response, conversation.thought, special_tokens=False)
        episode.response = Response(str(conversation.reply), plain, completion.response, not completion.stopped)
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
            self._workers.submit(together, Score(scoring, problem, responses, context, together[0].seats.seed))

    def _stop_sampling(self, episode: _Episode) -> None:
        """Drop what it still waits for, end its key, and record what its agents were given."""
        if episode.decoding:
            del self._decoding[episode.decoding]
            self.sampler.abort(episode.decoding)
        if episode.agents and self._service:
            self._service.dismiss(episode.agents)
            episode.seats.add_replies_of(episode.agents)
        episode.decoding = episode.agents = None

    def _reward(self, episode: _Episode, result: Result) -> None:
        for recording in episode.seats.recordings.values():
            recording.reward(result)
        self._finish(episode)

    def _fail(self, episode: _Episode, cause: str, is_error: bool = True) -> None:
        self._stop_sampling(episode)
        problem = episode.assignment.problem
        episode.failure = f"the reward or environment failed on the problem {problem.prompt!r:.200}:\n{cause}"
        episode.is_error = is_error
        if is_error and not self._skip_failures:
            raise UserError(episode.failure)
        self._finish(episode)

    def _finish(self, episode: _Episode) -> None:
        episode.finished = True
        if not all(peer.finished for peer in episode.peers):
            return
        group = Group(episode.assignment, [])
        for peer in episode.peers:
            group.add(peer.seats.recordings.values(), peer.failure, peer.is_error)
        self._finished.append(group)
