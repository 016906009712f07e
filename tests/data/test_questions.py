"""SFT's chats against the problems that RL holds out."""

import pytest

from nvfp4_rl.config.recipe import Sft
from nvfp4_rl.data.sft_corpus import load_sft_corpus
from nvfp4_rl.errors import UserError
from tests.data.files import task_of, write
from tests.data.test_demonstrations import CHAT

ROWS = [
    {"question": f"What is {n} and {n}?", "answer": str(2 * n), "hint": "A text that is longer."} for n in range(20)
]


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return {"messages": [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]}


def task_with(folder, training, held_out, *settings):
    paths = [f"data.path={write(folder / 'train.jsonl', training)}", "data.max_prompt_tokens=99"]
    paths += [f"data.eval_path={write(folder / 'test.jsonl', held_out)}"] if held_out else []
    return task_of(*paths, "data.chat_template=true", *settings, chat=CHAT)


def trained_text(folder, chats, task):
    sft = Sft(data=write(folder / "chats.jsonl", chats), steps=len(chats), batch_size=1, holdout=0)
    corpus = load_sft_corpus(sft, 1, CHAT, 999, task)
    return "".join(CHAT.tokenizer.decode(text.tokens) for n in range(len(chats)) for text in corpus.texts(n))


@pytest.mark.parametrize(
    "setting",
    [
        "data.system_prompt=S",
        "data.instruction=' Be brief.'",
        "data.prompt_template='{{ hint }} {{ question }}'",
        "data.prompt_template='Q: {{ question | lower }}'",
    ],
)
def test_one_file_for_both_trains_on_just_what_rl_does(tmp_path, setting):
    task = task_with(tmp_path, ROWS, None, "data.holdout=0.25", "eval.prompts=2", setting)
    text = trained_text(tmp_path, ROWS, task)
    expected = {problem.row["question"] for problem in task.training[0].usable}
    assert {row["question"] for row in ROWS if row["question"] in text} == expected
    assert len(expected) == 15


@pytest.mark.parametrize(
    ("turns", "is_trained"),
    [
        (["u:What  is 0\nand 0? ", "a:MARK"], False),
        (["u:What is 0 and 0? Be brief.", "a:MARK"], False),
        (["s:Be kind.", "u:What is 0 and 0?", "a:MARK"], False),
        (["u:Hello", "a:Hi", "u:What is 0 and 0?", "a:MARK"], False),
        (["u:What is 0 and 0?", "a:0", "u:Why?", "a:MARK"], False),
        (["u:What is 1 and 1?", "a:MARK"], True),
        (["u:0", "a:MARK"], True),
    ],
)
def test_a_held_out_problem_is_found_however_a_chat_asks_it(tmp_path, turns, is_trained):
    task = task_with(tmp_path, ROWS[1:], ROWS[:1], "data.instruction=' Be brief.'")
    assert ("MARK" in trained_text(tmp_path, [chat(*turns), chat("u:Hello", "a:Hi")], task)) == is_trained


def test_a_templates_cells_are_questions_but_the_answer_is_none(tmp_path):
    rows = [{"query": f"Is {n} odd?", "choices": "Say yes, or else say no.", "label": "no"} for n in (2, 4)]
    settings = ["data.prompt_template='{{ query }} {{ choices }}'", "data.answer_column=label"]
    task = task_with(tmp_path, rows, [rows[0] | {"query": "Is 3 odd?", "label": "yes"}], *settings)
    text = trained_text(tmp_path, [chat("u:Is 3 odd?", "a:SECRET"), chat("u:yes", "a:MARK")], task)
    assert "MARK" in text and "SECRET" not in text


def test_a_question_that_many_problems_share_gives_none_away(tmp_path):
    rows = [{"prompt": chat(f"s:It is {n}.", "u:Which?")["messages"], "answer": str(n)} for n in range(9)]
    chats = [chat(f"s:It is {n}.", "u:Which?", f"a:<{n}>") for n in range(9)]
    for held_out in (1, 3):
        text = trained_text(tmp_path, chats, task_with(tmp_path, rows[held_out:], rows[:held_out]))
        assert [n for n in range(9) if f"<{n}>" in text] == list(range(held_out, 9))


def test_a_games_openings_are_no_secret(tmp_path):
    task = task_of("data.path=generated:nim")
    opening = task.held_out[0].problems[0].prompt
    assert "MARK" in trained_text(tmp_path, [chat(f"u:{opening}", "a:MARK")], task)


def test_chats_that_are_all_held_out_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"sft\.data: every chat asks a problem that RL is evaluated on"):
        trained_text(tmp_path, ROWS[:3], task_with(tmp_path, ROWS[3:], ROWS[:3]))
