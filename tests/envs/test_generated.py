import re
from random import Random

import pytest

from nvfp4_rl.envs import comparison, series, word_problems


def terms_of(prompt, answer):
    return [int(term[::-1]) for term in (prompt + answer).split(",")]


def is_right(terms):
    return all((a + b) % 10_000 == c for a, b, c in zip(terms, terms[1:], terms[2:], strict=False))


def test_a_series_has_a_long_answer_which_pretraining_gets_right_only_at_times():
    for problem in series.problems("test")[:200]:
        assert len(problem.answer) == 104
        assert is_right(terms_of(problem.prompt, problem.answer))
    documents = [series.document(Random(seed))[0] for seed in range(400)]
    assert 0.25 < sum(is_right(terms_of(*each)) for each in documents) / 400 < 0.45  # about (1 - 0.06 x 0.83) ^ 21


def test_naming_a_number_without_comparing_is_right_half_of_the_time():
    problems = comparison.problems("test")
    assert 2 * sum(problem.prompt.startswith(f"Of {problem.answer} ") for problem in problems) == len(problems)
    assert all(int(problem.answer) == max(map(int, re.findall(r"\d+", problem.prompt))) for problem in problems)


@pytest.mark.parametrize("task", [comparison, series, word_problems])
def test_no_held_out_problem_is_trained_on(task):
    seen = {problem.prompt for problem in task.problems("train")}
    seen |= {task.document(Random(seed))[0][0] for seed in range(2000)}
    assert seen.isdisjoint(problem.prompt for problem in task.problems("test"))


def test_a_word_problems_label_is_what_its_sentences_come_to():
    effects = {
        r"(\d+) bags with (\d+)|of (\d+) friends gives the \w+ (\d+)": lambda count, a, b: count + a * b,
        r"(\d+) more": lambda count, a: count + a,
        r"(?:sells|gives|loses|takes) (\d+)": lambda count, a: count - a,
        r"doubles": lambda count: 2 * count,
        r"half": lambda count: count / 2,
    }
    for problem in word_problems.problems("test"):
        opening, *sentences = problem.prompt.split(". ")
        count = int(re.search(r"\d+", opening)[0])
        for sentence in sentences:
            for pattern, effect in effects.items():
                if found := re.search(pattern, sentence):
                    count = effect(count, *map(int, filter(None, found.groups())))
        assert problem.answer.endswith(f"#### {count:g}")
