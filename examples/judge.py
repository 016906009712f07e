"""A reward in TRL's form: a model behind an OpenAI-compatible URL grades each completion by the row's `rubric`.

It needs the `openai` package. Give `url` and `model` in `data.environment_kwargs`, and any key in JUDGE_API_KEY.
"""

import asyncio
import os
import re
from functools import cache
from typing import Any

from openai import AsyncOpenAI

_QUESTION = """Grade the response by the rubric. End with a line such as "Grade: 7", from 0 to 10.

<task>{task}</task>
<rubric>{rubric}</rubric>
<response>{response}</response>"""
_GRADE = re.compile(r"Grade:\W*?(10|\d)\b")


async def judge(
    prompts: list[Any], completions: list[Any], rubric: list[str], url: str, model: str, **kwargs: Any
) -> list[float]:
    questions = [
        _QUESTION.format(task=_text(prompt), rubric=own_rubric, response=_text(completion))
        for prompt, completion, own_rubric in zip(prompts, completions, rubric, strict=True)
    ]
    return await asyncio.gather(*(_grade(question, url, model) for question in questions))


async def _grade(question: str, url: str, model: str) -> float:
    answer = await _client(url).chat.completions.create(
        model=model, messages=[{"role": "user", "content": question}], temperature=0
    )
    verdict = answer.choices[0].message.content or ""
    if not (grades := _GRADE.findall(verdict)):
        raise ValueError(f"the judge gave no grade: {verdict!r}")  # a 0 would punish the policy for the judge's fault
    return int(grades[-1]) / 10


@cache
def _client(url: str) -> AsyncOpenAI:
    """It tries again by itself after a lost connection or a 429."""
    return AsyncOpenAI(base_url=url, api_key=os.environ.get("JUDGE_API_KEY", "none"))


def _text(text_or_messages: Any) -> str:
    return text_or_messages if isinstance(text_or_messages, str) else text_or_messages[-1]["content"]
