"""The sampler's side of the endpoint: from a query to a request, and from its completions to an answer."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from queue import Empty
from typing import Protocol

from nvfp4_rl.config.endpoint import Endpoint
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.conversation import Conversation
from nvfp4_rl.endpoint.clients import Client
from nvfp4_rl.endpoint.history import Asking, next_call_number
from nvfp4_rl.endpoint.queries import Choice, Outcome, Query, Refusal, TooLong
from nvfp4_rl.endpoint.server import Exchange, Server, new_key
from nvfp4_rl.engine.requests import Completion, Request
from nvfp4_rl.envs.environments import POLICY, Access
from nvfp4_rl.errors import UserError

_STREAM_SECONDS = 0.05  # between the pieces of a live stream
_UNSETTLED_CHARACTERS = 32  # at the end of a reply so far, which may turn out to begin a tag

logger = logging.getLogger(__name__)


class Engine(Protocol):
    def submit(self, request: Request) -> list[Completion]: ...

    def abort(self, completion: Completion) -> None: ...


@dataclass(frozen=True)
class _Decoding:
    asking: Asking
    completions: list[Completion]


class Service:
    """Its owner steps the engine. It calls `admit` before each step, and `finish` for each completion of ours."""

    def __init__(self, engine: Engine, chat: Chat, vocabulary: int, settings: Endpoint) -> None:
        self._engine = engine
        self._chat = chat
        self._vocabulary = vocabulary
        self._server = Server(settings)
        self._keys: dict[Client, str] = {}
        self._decoding: dict[Exchange, _Decoding] = {}
        self._exchanges: dict[Completion, Exchange] = {}
        self._streamed_at = 0.0
        self._held: list[Client] = []

    def open(self, client: Client, key: str | None = None) -> Access:
        self._keys[client] = key = key or new_key()
        self._server.clients[key] = client
        return Access(self._server.base_url, key)

    def dismiss(self, client: Client) -> None:
        """Refuse its key from now on, and what it is still waiting for."""
        del self._server.clients[self._keys.pop(client)]
        for exchange in [each for each in self._decoding if each.client is client] if client.stopwatch.requests else ():
            self._refuse(exchange, Refusal.of_key())

    def close(self) -> None:
        self._server.close()

    def pause(self) -> None:
        """Count no time against any client until the next `admit`, since their requests must wait for that."""
        self._held = list(self._keys)
        for client in self._held:
            client.stopwatch.is_held = True

    def admit(self, patience: float = 0) -> None:
        """Submit the requests that have come in. Wait at most `patience` seconds for the first."""
        while self._held:
            self._held.pop().stopwatch.is_held = False
        inbox = self._server.inbox
        with suppress(Empty):
            for _ in range(max(inbox.qsize(), 1)):  # and no more, or a flood of them would stop all decoding
                exchange = inbox.get(timeout=patience)
                if exchange.is_withdrawn:
                    self._end(exchange)
                else:
                    with self._refusing(exchange):
                        self._submit(exchange)
        if time.monotonic() > self._streamed_at + _STREAM_SECONDS:
            for exchange in [each for each in self._decoding if each.query.streams and each.client.streams_live]:
                with self._refusing(exchange):
                    self._stream(exchange)
            self._streamed_at = time.monotonic()

    def finish(self, completion: Completion) -> None:
        exchange = self._exchanges.pop(completion)
        decoding = self._decoding[exchange]
        if any(each in self._exchanges for each in decoding.completions):
            return
        with self._refusing(exchange):
            choices = [self._choice(exchange, decoding.asking, each) for each in decoding.completions]
            self._end(exchange)
            exchange.client.stopwatch.reset()
            exchange.answer(Outcome(completion.request.prompt, choices))

    def _submit(self, exchange: Exchange) -> None:
        client, query = exchange.client, exchange.query
        if client not in self._keys:
            raise Refusal.of_key()
        asking = self._asking(exchange)
        prompt = asking.conversation.tokens
        if query.only_counts:
            exchange.answer(Outcome(prompt))
            return
        client.ran_out = len(prompt) >= client.rules.max_length
        if client.ran_out:
            raise TooLong(len(prompt), client.rules.max_length)
        sampling, seeds = client.admit(query, prompt)
        request = client.rules.request(asking.conversation, seeds, sampling, client.group)
        max_tokens = min(request.max_tokens, query.max_tokens or request.max_tokens)
        request = replace(request, max_tokens=max_tokens, stop_tokens=request.stop_tokens | query.stop_tokens)
        completions = self._engine.submit(request)
        self._decoding[exchange] = _Decoding(asking, completions)
        self._exchanges |= dict.fromkeys(completions, exchange)
        client.stopwatch.requests += 1
        if query.streams:
            exchange.answer(Outcome(prompt, [Choice()] * query.samples))

    def _asking(self, exchange: Exchange) -> Asking:
        client, query = exchange.client, exchange.query
        chat = self._chat.with_stop_strings(query.stop_strings) if query.stop_strings else self._chat
        if query.tokens is None:
            system_prompt = client.system_prompt if query.seat == POLICY else None
            return client.history.asking(chat, query, system_prompt, client.variables, client.rules.max_length)
        if max(query.tokens) >= self._vocabulary:
            raise Refusal(f"token_ids has {max(query.tokens)}, and the vocabulary has {self._vocabulary} tokens.")
        return Asking(Conversation(chat, (), (), None, query.tokens), b"")

    def _choice(self, exchange: Exchange, asking: Asking, completion: Completion) -> Choice:
        query, response = exchange.query, completion.response
        replied = asking.conversation.replied(response, next_call_number(query.messages))
        reply = replied.reply
        by_string = completion.stopped and response[-1] not in completion.request.stop_tokens
        stop = next((each for each in query.stop_strings if by_string and reply.endswith(each)), None)
        choice = Choice(
            content=reply.content.removesuffix(stop or ""),
            reasoning=reply.reasoning,
            finished=True,
            tool_calls=[call for call in reply.tool_calls if not call.error][: 1 if query.one_call else None],
            tokens=response,
            logprobs=completion.logprobs,
            pieces=[self._chat.tokenizer.decode([token]) for token in response if query.wants_pieces],
            truncated=not completion.stopped,
            stop_string=stop,
        )
        if query.tokens is None:
            exchange.client.history.add(asking, replied, choice)
        exchange.client.record(query.seat, completion, reply)
        return choice

    def _stream(self, exchange: Exchange) -> None:
        decoding = self._decoding[exchange]
        asking = decoding.asking.conversation
        choices = [_settled(asking, each.response, exchange.query) for each in decoding.completions]
        exchange.answer(Outcome(asking.tokens, choices))

    @contextmanager
    def _refusing(self, exchange: Exchange) -> Iterator[None]:
        """Whatever a request brings about ends that request alone."""
        try:
            yield
        except Refusal as refusal:
            self._refuse(exchange, refusal)
        except UserError as error:
            self._refuse(exchange, Refusal(str(error)))
        except Exception as error:
            logger.exception("The endpoint could not answer a request.")
            self._refuse(exchange, Refusal(f"The request could not be answered: {error!r}", 500))

    def _refuse(self, exchange: Exchange, refusal: Refusal) -> None:
        self._end(exchange)
        exchange.answer(refusal)

    def _end(self, exchange: Exchange) -> None:
        if decoding := self._decoding.pop(exchange, None):
            exchange.client.stopwatch.requests -= 1
            for completion in decoding.completions:
                if self._exchanges.pop(completion, None):
                    self._engine.abort(completion)


def _settled(asking: Conversation, response: list[int], query: Query) -> Choice:
    """Return what later tokens cannot change in an unfinished reply. With tools, any text may become a call."""
    reply = asking.replied(response).reply
    held = max([_UNSETTLED_CHARACTERS, *map(len, query.stop_strings)])
    if len(reply.content) <= held:
        return Choice(reasoning=reply.reasoning[:-held])
    return Choice("" if query.tools else reply.content[:-held], reply.reasoning)
