"""Rewards grade what follows a thought, in any model's spelling."""

import pytest

from nvfp4_rl import math_reward
from nvfp4_rl.envs.rewards import exact_reward
from nvfp4_rl.envs.thoughts import after_thought, ends_in_thought, open_thought

TAGS = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("<longcat_think>", "</longcat_think>"),
    ("[THINK]", "[/THINK]"),
    ("\u25c1think\u25b7", "\u25c1/think\u25b7"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
]


@pytest.mark.parametrize("reward", [math_reward, exact_reward])
@pytest.mark.parametrize(("start", "end"), TAGS)
def test_only_what_follows_a_thought_is_graded(reward, start, end):
    assert reward(f"{start}\\boxed{{17}}{end}\n\n18\n", "18") == 1.0
    assert reward(f"\\boxed{{17}}{end}18", "18") == 1.0
    for response in [f"{start}18", f"{start}\\boxed{{18}}", f"{start}\\boxed{{18}}{end}", f"{start}a{end}18{start}"]:
        assert reward(response, "18") == 0.0


@pytest.mark.parametrize(
    ("text", "opening", "after"),
    [
        (" a ", None, " a "),
        ("<think>a</think>b[THINK]c[/THINK] d", None, " d"),
        ("<think>a</think>b[THINK]c", "[THINK]", ""),
        ("<think>a[/THINK]b", "<think>", ""),
        ("<think>a<reasoning>b</reasoning>c", "<think>", ""),
        ("Well.<think>a<reasoning>b</reasoning>c", "<think>", ""),
        ("<think>Use <reasoning> tags.</think>b", None, "b"),
        ("Use <reasoning> tags.</think>b", None, "b"),
    ],
)
def test_a_thought_ends_with_its_own_tag(text, opening, after):
    assert (open_thought(text), ends_in_thought(text), after_thought(text)) == (opening, bool(opening), after)


def test_exact_accepts_a_label_that_has_a_thought_in_it():
    assert exact_reward("<think>a</think>b", "<think>a</think>b") == 1.0
