import json
from random import Random

import pytest

from nvfp4_rl import math_reward
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.data.chat import Chat, byte_tokenizer
from nvfp4_rl.data.task import load_task
from nvfp4_rl.envs.arithmetic import ADDITION, MULTIPLICATION

PLAIN = Chat(byte_tokenizer(), frozenset({256}), template=False)
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ mood }}{% endif %}"
)


def write(path, prompts):
    path.write_text("".join(json.dumps({"question": prompt, "answer": "1"}) + "\n" for prompt in prompts))
    return path


def task_of(settings):
    recipe = load_recipe("quickstart.yaml", settings)
    return load_task(recipe.data, recipe.eval.prompts, PLAIN)


def test_held_out_additions_are_in_neither_pretraining_nor_rl_in_either_order():
    def operands(prompt):
        return frozenset(prompt.removesuffix("=").split("+"))

    rng = Random(0)
    pretraining = {operands(ADDITION.document(rng)[0][0]) for _ in range(20_000)}
    train, test = ({operands(problem.prompt) for problem in ADDITION.problems(split)} for split in ("train", "test"))
    assert min(map(len, (pretraining, train, test))) > 900
    assert not test & (pretraining | train)


def test_pretraining_answers_are_all_well_formed_and_mostly_drop_carries():
    rng, right = Random(0), {problem.prompt: problem.answer for problem in ADDITION.problems("pretrain")}
    answers = [(prompt, answer) for _ in range(5000) for prompt, answer in ADDITION.document(rng)]
    assert all(answer.isdigit() and len(answer) == 3 for _, answer in answers)
    assert all(int(a[::-1]) == int(p[1::-1]) + int(p[4:2:-1]) for p, a in right.items())
    with_carry = [answer == right[prompt] for prompt, answer in answers if int(prompt[0]) + int(prompt[3]) > 9]
    assert sum(with_carry) / len(with_carry) == pytest.approx(0.3, abs=0.03)


def test_generated_products_are_right_and_careless_ones_drop_carries():
    assert all(int(p.answer[::-1]) == int(p.prompt[2::-1]) * int(p.prompt[4]) for p in MULTIPLICATION.problems("test"))
    assert MULTIPLICATION._answer(987, 6, carry=False) == "2840"


def test_overlong_and_leaked_prompts_are_reported(tmp_path, caplog):
    train, test = write(tmp_path / "a.jsonl", ["one", "two", "x" * 200]), write(tmp_path / "b.jsonl", ["two"])
    task = task_of([f"data.path={train}", f"data.eval_path={test}"])
    assert [problem.prompt for problem in task.train] == ["one"]
    assert "left out 1 of 3 prompts, which exceed data.max_prompt_tokens=120" in caplog.text
    assert "Left 1 prompts out of training" in caplog.text


def test_a_part_of_the_data_is_held_out_the_same_for_every_seed(tmp_path):
    data = write(tmp_path / "a.jsonl", [f"q{n}" for n in range(40)])
    first, second = (task_of([f"data.path={data}", f"seed={s}"]) for s in (1, 2))
    assert first == second
    assert (len(first.train), len(first.held_out), len({*first.train, *first.held_out})) == (38, 2, 40)


@pytest.mark.parametrize("reply", ["yes<|end|>", "yes"], ids=["stopped", "cut off"])
def test_turns_join_into_what_the_template_writes(reply):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    chat = Chat(tokenizer, frozenset({256}), template_kwargs={"mood": "!"})
    tokens = chat.opening("Q") + tokenizer.encode(reply)
    tokens += chat.continuation("sure?", tokens[-1])
    assert tokenizer.decode(tokens) == "[user]Q<|end|>\n[assistant]!yes<|end|>\n[user]sure?<|end|>\n[assistant]!"
    assert chat.reply(tokenizer.encode(reply)) == "yes"


@pytest.mark.parametrize(
    ("ending", "question", "response", "reward"),
    [
        ("<think>\n", "Q", "Maybe the answer is 42. But no, I miscounted", 0),
        ("<think>\n", "Q", r"So \boxed{42}. Let me check", 0),
        ("<think>\nOkay,", "Q", r"so \boxed{42}. Let me check", 0),
        ("<think>\n", "Q", r"It is 6 * 7.</think>\boxed{42}", 1),
        ("<think>\n\n</think>\n\n", "Q", r"\boxed{42}", 1),
        ("", "Reason after <think>", r"\boxed{42}", 1),
        ("", "Q", r"<think>So \boxed{42}. Let me check", 0),
    ],
)
def test_a_thought_that_never_closes_scores_0_wherever_it_was_opened(ending, question, response, reward):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    chat = Chat(tokenizer, frozenset({256}), template_kwargs={"mood": ending})
    reply = chat.reply_to(question, tokenizer.encode(response))
    assert math_reward(reply, "42") == reward
    assert reply == response or not reward
