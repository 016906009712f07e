"""The HTTP side. It runs in a thread of its own, checks keys and requests, and leaves the rest to the sampler's."""

import asyncio
import json
import logging
import resource
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import SimpleQueue
from urllib.parse import unquote

from aiohttp import web
from pydantic import ValidationError

from nvfp4_rl.background import BackgroundLoop
from nvfp4_rl.config.endpoint import Endpoint
from nvfp4_rl.endpoint.chat_completions import ChatCompletion
from nvfp4_rl.endpoint.clients import Client
from nvfp4_rl.endpoint.dialect import Dialect
from nvfp4_rl.endpoint.generate import Generate
from nvfp4_rl.endpoint.messages import Messages, TokenCount
from nvfp4_rl.endpoint.queries import Outcome, Query, Refusal
from nvfp4_rl.envs.environments import POLICY
from nvfp4_rl.errors import UserError, dotted
from nvfp4_rl.text import well_formed

_ROUTES: dict[str, type[Dialect]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": TokenCount,
    "/inference/v1/generate": Generate,
}
_BODY_SECONDS = 300
_KEEP_ALIVE_SECONDS = 10.0
_CANNOT_CONSTRAIN = (
    "This {} would constrain what the policy samples, which this server cannot do. "
    "Ask in the prompt, and set endpoint.ignore_constraints if the client must send it."
)

_aiohttps_log = logging.getLogger(f"{__name__}.aiohttp")
_aiohttps_log.disabled = True  # it would print a traceback for each request that is not HTTP


@dataclass(eq=False)
class Exchange:
    """One request, while it is answered."""

    client: Client
    query: Query
    answer: Callable[[Outcome | Refusal], object]  # any thread may call it
    is_withdrawn: bool = False


class Server:
    """Puts each request in `inbox`, and once more if its client goes away."""

    def __init__(self, settings: Endpoint) -> None:
        self.inbox: SimpleQueue[Exchange] = SimpleQueue()
        self.clients: dict[str, Client] = {}  # by their keys
        self._ignores_constraints = settings.ignore_constraints
        self._most_bytes = settings.max_request_mib << 20
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each agent has a connection
        listener = _listener(settings)
        host = settings.public_host or (socket.getfqdn() if settings.host in ("0.0.0.0", "::") else settings.host)
        self.base_url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        self._background = BackgroundLoop()
        self._runner = self._background.run(self._start(listener))

    def close(self) -> None:
        self._background.run(self._runner.cleanup())
        self._background.close()

    async def _start(self, listener: socket.socket) -> web.AppRunner:
        application = web.Application(client_max_size=self._most_bytes)
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(
            application, handler_cancellation=True, access_log=None, logger=_aiohttps_log, shutdown_timeout=0.1
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        return runner

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        path = request.path.replace("/v1/v1/", "/v1/")  # Anthropic's client adds its own to `base_url`
        kind = _ROUTES.get(path, ChatCompletion)
        try:
            client, seat = self._holder(request)
            if (request.method, path) == ("GET", "/v1/models"):
                card = {"id": POLICY, "object": "model", "created": 0, "owned_by": "nvfp4-rl"}
                card["max_model_len"] = client.rules.max_length
                return web.json_response({"object": "list", "data": [card]})
            if request.method != "POST" or path not in _ROUTES:
                hint = " Switch the client from Responses to Chat Completions." if "responses" in path else ""
                raise Refusal(f"There is no such route. POST to one of {', '.join(_ROUTES)}.{hint}", 404)
            dialect, query = _parsed(kind, await self._body(request))
            if query.constraint and not self._ignores_constraints:
                raise Refusal(_CANNOT_CONSTRAIN.format(query.constraint))
            return await self._exchange(request, dialect, client, replace(query, seat=seat))
        except Refusal as refusal:
            return web.json_response(kind.error(refusal), status=refusal.status)

    def _holder(self, request: web.Request) -> tuple[Client, str]:
        """Return whose key it brings, and the seat that follows the key."""
        for given in (request.headers.get("x-api-key"), request.headers.get("Authorization", "").partition(" ")[2]):
            key, _, seat = (given or "").partition(".")
            if client := self.clients.get(given or ""):
                return client, POLICY
            if client := self.clients.get(key):
                return client, unquote(seat)
        raise Refusal.of_key()

    async def _body(self, request: web.Request) -> bytes:
        if (request.content_length or 0) <= self._most_bytes:
            try:
                with suppress(web.HTTPRequestEntityTooLarge):
                    return await asyncio.wait_for(request.read(), _BODY_SECONDS)
            except TimeoutError:
                raise Refusal(f"The request did not arrive within {_BODY_SECONDS} s.", 408) from None
        raise Refusal(f"A request may have {self._most_bytes >> 20} MiB, by endpoint.max_request_mib.", 413)

    async def _exchange(
        self, request: web.Request, dialect: Dialect, client: Client, query: Query
    ) -> web.StreamResponse:
        answers: asyncio.Queue[Outcome | Refusal] = asyncio.Queue()
        loop = self._background.loop
        exchange = Exchange(client, query, lambda answer: loop.call_soon_threadsafe(answers.put_nowait, answer))
        self.inbox.put(exchange)
        try:
            if isinstance(answer := await answers.get(), Refusal):
                raise answer
            if query.streams:
                return await _stream(request, dialect, answer, answers)
            return web.json_response(dialect.response(answer))
        except (asyncio.CancelledError, ConnectionError):
            exchange.is_withdrawn = True
            self.inbox.put(exchange)
            raise


def new_key() -> str:
    return f"sk-{secrets.token_urlsafe(32)}"


def _listener(settings: Endpoint) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        return socket.create_server((settings.host, settings.port), family=family, backlog=socket.SOMAXCONN)
    except (OSError, OverflowError) as error:
        way_out = "Set another endpoint.host or endpoint.port. `serve` also takes --port."
        raise UserError(f"cannot listen on {settings.host}, port {settings.port}: {error}. {way_out}") from None


def _parsed(kind: type[Dialect], body: bytes) -> tuple[Dialect, Query]:
    try:
        dialect = kind.model_validate_json(well_formed(json.dumps(json.loads(body), ensure_ascii=False)))
        return dialect, dialect.query()
    except ValidationError as error:
        deepest = max(error.errors(), key=lambda each: len(each["loc"]))
        raise Refusal(f"{dotted(deepest['loc']) or 'The request'}: {deepest['msg']}") from None
    except UserError as error:
        raise Refusal(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The request is not JSON: {error}") from None


async def _stream(
    request: web.Request, dialect: Dialect, first: Outcome, later: asyncio.Queue[Outcome | Refusal]
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await response.prepare(request)
    earlier: Outcome | None = None
    answer: Outcome | Refusal = first
    while isinstance(answer, Outcome):
        await response.write("".join(dialect.events(earlier, answer)).encode())
        if answer.finished:
            return response
        earlier = answer
        while answer is earlier:
            try:
                answer = await asyncio.wait_for(later.get(), _KEEP_ALIVE_SECONDS)
            except TimeoutError:
                await response.write(b": keep-alive\n\n")
    await response.write(dialect.error_event(answer).encode())
    return response
