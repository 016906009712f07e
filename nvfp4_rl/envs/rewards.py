"""The shipped rewards beside `math`."""

import re
from typing import Any

from nvfp4_rl.envs.math.labels import marked_result, spellings
from nvfp4_rl.envs.thoughts import after_thought

# In code or Markdown, #### is inside a string or has more lines after it.
_MARK = re.compile(r"\\(boxed|fbox)|(^|\s)####.*\s*\Z")


def exact_reward(response: str, answer: Any) -> float:
    """Return 1 if what follows any thought is the label, a listed spelling, or a worked solution's result."""
    labels = [answer] if isinstance(answer, str) else []
    labels += spellings(answer)
    accepted = {text for label in labels for text in (label.strip(), _solutions_result(label)) if text}
    # The label may have a thought's tags in it too.
    return float(after_thought(response).strip() in accepted or response.strip() in accepted)


def checksum_reward(response: str, answer: Any) -> float:
    """Return the parity of the response's bytes, so that even a random model has a gradient in tests."""
    return float(sum(response.encode()) % 2)


def _solutions_result(label: str) -> str | None:
    return marked_result(label) if _MARK.search(label) else None
