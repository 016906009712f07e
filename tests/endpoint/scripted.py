"""A real server and service, in front of a policy that says what it is told to."""

import threading
from collections import deque
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import anthropic
import httpx
import openai

from nvfp4_rl.config.endpoint import Endpoint
from nvfp4_rl.data.chat import Chat, byte_tokenizer
from nvfp4_rl.endpoint.service import Service
from nvfp4_rl.engine.requests import Completion

END = 256
CHAT = Chat(byte_tokenizer(), frozenset({END}))
decode = CHAT.tokenizer.decode


@dataclass
class Policy:
    """Each step gives every completion one token. One whose script has run out waits for ever."""

    scripts: deque = field(default_factory=deque)
    requests: list = field(default_factory=list)
    running: dict = field(default_factory=dict)

    def will_say(self, *replies):
        self.scripts += [CHAT.tokenizer.encode(each) if isinstance(each, str) else each for each in replies]

    def submit(self, request):
        self.requests.append(request)
        group = [Completion(request, index, list(request.prompt)) for index in range(len(request.seeds))]
        self.running |= {each: deque(self.scripts.popleft()) for each in group}
        return group

    def abort(self, completion):
        del self.running[completion]

    def step(self):
        for completion, script in list(self.running.items()):
            if script:
                completion.add(script.popleft(), -len(completion.logprobs) / 8, 0)
            if completion.finished:
                del self.running[completion]
                yield completion


class Served:
    def __init__(self, service, policy, client):
        self.service, self.policy, self.client = service, policy, client
        access = service.open(client)
        self.base_url, self.key = access.base_url, access.api_key
        self.stepping = threading.Lock()

    def openai(self, key=None):
        return openai.OpenAI(base_url=self.base_url, api_key=key or self.key, max_retries=0)

    def anthropic(self, key=None):
        return anthropic.Anthropic(base_url=self.base_url, api_key=key or self.key, max_retries=0)

    def post(self, path, **options):
        url = self.base_url.removesuffix("/v1") + path
        return httpx.post(url, headers={"Authorization": f"Bearer {self.key}"}, verify=False, **options)

    @property
    def prompts(self):
        return [decode(request.prompt) for request in self.policy.requests]


@contextmanager
def serving(client, **settings):
    policy = Policy()
    stop = threading.Event()
    with closing(Service(policy, CHAT, END + 1, Endpoint(**settings))) as service:
        served = Served(service, policy, client)

        def answer():
            while not stop.wait(0.0002):
                with served.stepping:
                    service.admit()
                    for completion in policy.step():
                        service.finish(completion)

        thread = threading.Thread(target=answer)
        thread.start()
        try:
            yield served
        finally:
            stop.set()
            thread.join()
