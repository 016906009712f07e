"""Train on a task of `reasoning-gym`. `python examples/gym_task.py leg_counting > rows.jsonl` writes its problems."""

import json
import sys
from typing import Any

import reasoning_gym
from reasoning_gym.utils import extract_answer

_INSTRUCTION = "Give the final answer between <answer> and </answer>."


def score(response: str, answer: str, row: dict[str, Any]) -> float:
    """Many tasks have several right answers, so the library's own check decides."""
    return reasoning_gym.get_score_answer_fn(row["task"])(extract_answer(response), json.loads(row["entry"]))


if __name__ == "__main__":
    [task] = sys.argv[1:]
    for entry in reasoning_gym.create_dataset(task, size=2000, seed=0):
        prompt = f"{entry['question']}\n\n{_INSTRUCTION}"
        print(json.dumps({"prompt": prompt, "answer": entry["answer"], "task": task, "entry": json.dumps(entry)}))
