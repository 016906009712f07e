"""An agent that is written against the `openai` client. It calls tools, and compacts its history when that grows long.

It answers a question from `generated:calculator`, and then a second one that depends on the first answer.
"""

import json
import operator
from typing import Any

import openai

from nvfp4_rl import Episode, Problem

_FUNCTIONS = {"add": operator.add, "mul": operator.mul}
_CLIENT = openai.AsyncOpenAI(api_key="each episode has its own")  # one for all, since making one takes 20 ms


class Agent:
    """Nothing here knows that it is being trained."""

    def __init__(self, client: openai.AsyncOpenAI, tools: Any, budget: int) -> None:
        self.compactions = 0
        self._client = client
        self._tools = tools
        self._budget = budget
        self._messages: list[Any] = []
        self._context_tokens = 0

    async def ask(self, question: str) -> str:
        if self._context_tokens > self._budget:
            self._messages = []  # the question has all that it needs of them. A larger model would write a summary
            self.compactions += 1
        reply = await self._reply_to({"role": "user", "content": question})
        if reply.tool_calls:
            reply = await self._reply_to(*map(_result_of, reply.tool_calls))
        return (reply.content or "").strip()

    async def _reply_to(self, *messages: Any) -> Any:
        self._messages += messages
        response = await self._client.chat.completions.create(model="any", messages=self._messages, tools=self._tools)
        self._context_tokens = response.usage.total_tokens if response.usage else 0
        self._messages.append(response.choices[0].message)
        return response.choices[0].message


async def play(problem: Problem, episode: Episode, budget: int = 4096) -> dict[str, float]:
    agent = Agent(_CLIENT.with_options(base_url=episode.base_url, api_key=episode.api_key), problem.tools, budget)
    more = episode.rng.randrange(10, 100)
    try:
        first = await agent.ask(str(problem.prompt))
        second = await agent.ask(f"{first[:2]}+{more}")
    except openai.BadRequestError as error:
        if error.code != "context_length_exceeded":
            raise
        return {"policy": 0, "compactions": agent.compactions}
    is_right = first == problem.answer and second == str(int(first[:2]) + more)
    return {"policy": is_right, "compactions": agent.compactions}


def _result_of(call: Any) -> dict[str, str]:
    arguments = json.loads(call.function.arguments)
    numbers = [arguments.get(name) for name in "ab"]
    is_valid = call.function.name in _FUNCTIONS and all(isinstance(number, int) for number in numbers)
    result = _FUNCTIONS[call.function.name](*numbers) if is_valid else "no such call"
    return {"role": "tool", "tool_call_id": call.id, "content": str(result)}
