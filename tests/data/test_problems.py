import gzip
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_rl import final_answer, math_reward
from nvfp4_rl.data import parquet
from nvfp4_rl.envs.problem import Message, Problem
from nvfp4_rl.errors import UserError
from tests.data.files import load, rows_of, write

QUESTION = 'What is 5², "roughly"; or,\nexactly?'
CHAT = [{"role": "user", "content": QUESTION}]
WORKED = "We square five by taking it five times, which gives us the result."
DAPO = {
    "data_source": "math_dapo",
    "prompt": CHAT,
    "ability": "MATH",
    "reward_model": {"ground_truth": "25", "style": "rule-lighteval/MATH_v2"},
    "extra_info": {"index": "9a9b6eb4"},
}
CHAT_SHAPES = {
    "DAPO": DAPO,
    "AIME in DAPO's columns": DAPO | {"extra_info": {"index": 2, "raw_problem": "Bare"}},
    "slime": {"prompt": [CHAT[0] | {"step_loss_mask": 1}], "label": "25"},
}
TEXT_SHAPES = {
    "open-r1": DAPO | {"prompt": QUESTION, "solution": "25", "source_prompt": CHAT},
    "H4 AIME": {"id": 60, "problem": QUESTION, "solution": WORKED, "answer": "025", "url": "", "year": "2024"},
    "Maxwell-Jia AIME": {"ID": "2024-I-1", "Problem": QUESTION, "Solution": WORKED, "Answer": 25},
    "GSM8K": {"question": QUESTION, "answer": f"{WORKED} <<5*5=25>>25\n#### 25"},
    "AMC": {"problem": QUESTION, "question": QUESTION, "answer": 25.0},
    "MATH": {"problem": QUESTION, "solution": WORKED + r" $\boxed{25}$"},
}


@pytest.fixture(params=["parquet", "jsonl", "json", "csv"])
def path(request, tmp_path):
    return tmp_path / f"set.{request.param}"


@pytest.mark.parametrize("shape", CHAT_SHAPES | TEXT_SHAPES)
def test_published_shapes_load_without_settings(path, shape, caplog):
    prompt = (Message("user", QUESTION),) if shape in CHAT_SHAPES else QUESTION
    [problem] = load(write(path, [(CHAT_SHAPES | TEXT_SHAPES)[shape]]))
    assert (problem.prompt, math_reward(r"\boxed{25}", problem.answer), math_reward("26", problem.answer)) == (
        prompt,
        1,
        0,
    )
    assert not caplog.records


@pytest.mark.parametrize(
    ("stored", "label"),
    [
        ("So.\n#### 1,450,000", "1450000"),
        ("#### -10", "-10"),
        ("000", "0"),
        (0, "0"),
        (1e-7, "0.0000001"),
        ("100", "100"),
        ("12345678901234567890123456789012345", "12345678901234567890123456789012345"),
        ("1,2", "1,2"),
        (r"Thus \boxed{\frac{1}{2}}.", r"\frac{1}{2}"),
    ],
)
def test_a_reward_gets_the_label_as_written_and_can_ask_for_its_result(path, stored, label):
    [problem] = load(write(path, rows_of(("Q", stored))), "written")
    assert (problem.answer, final_answer(problem.answer)) == (str(stored), label)


def test_columns_can_be_named_and_nested(path):
    source = write(path, [{"Task": "Q", "meta": {"gold": "7"}, "answer": "8"}])
    assert load(source, prompt_column="task", answer_column="meta.gold") == [Problem("Q", "7")]
    with pytest.raises(UserError, match=r"data\.answer_column is 'meta\.glod'.*Did you mean 'meta\.gold'"):
        load(source, prompt_column="task", answer_column="meta.glod")
    with pytest.raises(UserError, match=r"no prompt column among 'Task'.*data\.prompt_column"):
        load(source)


def test_repeats_load_once_with_a_notice(path, caplog, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_ROWS", 7)
    problems = load(write(path, rows_of(("C", "1"), ("A", "2"), ("B", "3")) * 100))
    assert problems == [Problem("C", "1"), Problem("A", "2"), Problem("B", "3")]
    assert "removed 297 of 300 rows" in caplog.text


def test_prompts_with_conflicting_labels_are_removed_and_reported(path, caplog):
    rows = rows_of(("A b", "1"), ("C", "025"), ("A\n b", "2"), ("C", "25"))
    assert load(write(path, rows)) == [Problem("C", "025")]
    assert "removed 1 of 2 prompts, which have conflicting labels, such as '1' (set." in caplog.text
    with pytest.raises(UserError, match="every prompt has conflicting labels"):
        load(write(path, rows[::2]))


def test_a_missing_answer_names_its_row(path, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_ROWS", 2)
    place = {".parquet": "row 3", ".jsonl": "line 3", ".json": "record 3", ".csv": "line 4"}[path.suffix]
    with pytest.raises(UserError, match=f"{path.name}: {place}: the answer in 'answer' is missing"):
        load(write(path, rows_of(("A", "1"), ("A", "1"), ("B", None))))


JSON_LINES = '{"question": "É, 1\\n2", "answer": 3}\n{"question": "B", "answer": "4"}\n'
CSV = 'question,answer\n"É, 1\n2",3\nB,4\n'
UNTIDY = {
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n").encode(),
    "utf16.csv": CSV.encode("utf-16"),
    "blank.csv": '\nquestion,answer\n\n"É, 1\n2",3\n,\n  \nB,4\n\n'.encode(),
    "case.CSV": CSV.replace("question,answer", " QUESTION , Answer").encode(),
    "semicolons.csv": 'sep=;\nquestion;answer;\n"É, 1\n2";3;\nB;4\n'.encode(),
    "title.csv": f"Homework,\n\n{CSV}".encode(),
    "joined.csv": CSV.replace("B,4", "\ufeffquestion,answer\nB,4").encode(),
    "tabs.tsv": 'question\tanswer\n"É, 1\n2"\t3\nB\t4'.encode(),
    "windows.jsonl": JSON_LINES.replace("}\n", "}\r\n\r\n").encode("utf-8-sig"),
    "lines.json": JSON_LINES.encode(),
    "packed.jsonl.gz": gzip.compress(JSON_LINES.encode(), mtime=0),
    "wrapped.json": json.dumps({"version": 1, "data": rows_of(("É, 1\n2", 3), ("B", 4))}, indent=1).encode(),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in rows_of(("É, 1\n2", 3), ("B", 4))).encode(),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_files_read_like_clean_ones(tmp_path, name):
    (tmp_path / name).write_bytes(UNTIDY[name])
    assert load(str(tmp_path / name)) == [Problem("É, 1\n2", "3"), Problem("B", "4")]


GOOD_LINE = b'{"question": "A", "answer": "1"}\n'
BROKEN = [
    ("a.jsonl", GOOD_LINE + b'\n{"question": "B", "ans', "line 3, column 19 is not valid JSON"),
    ("a.jsonl", GOOD_LINE + b'{"question": "B", "solution": "2"}', "line 2: the answer in 'answer' is missing"),
    ("a.jsonl", GOOD_LINE + b'{"question": "B", "answer": NaN}', "line 2: the answer in 'answer' is missing"),
    ("a.jsonl", GOOD_LINE + b'{"question": "B", "answer": [1, 2]}', "line 2: .* may be one tuple or several answers"),
    ("a.jsonl", GOOD_LINE + b'{"question": " ", "answer": 1}', "line 2: the prompt in 'question' is missing"),
    ("a.jsonl", GOOD_LINE + b'"text"', "line 2 must be an object"),
    ("a.jsonl", b'{"question": "A", "answer": 1, "answer": 2}', "line 1 .*'answer' appears 2 times"),
    ("a.jsonl", b'{"question": "A", "answer": 1, "label": 2}', "line 1: 'answer' and 'label' differ"),
    ("a.jsonl", b'{"prompt": [{"role": "user"}], "label": 1}', "line 1: .* without text for 'role' and"),
    ("a.jsonl", b'{"prompt": [{"role": "assistant", "content": "1"}], "label": 1}', "give the answer away"),
    ("a.jsonl", json.dumps({"problem": "A", "solution": WORKED}).encode(), "line 1: .* is worked text"),
    ("a.json", b'[\n{"question": "A",\n"answer": }]', "line 3, column 11 is not valid JSON"),
    ("a.csv", b"question,answer\nA,1\nB,1,000\n", "line 3 has 3 cells, but the header has 2"),
    ("a.csv", b'question,answer\n"A,1\nB,2\n', "line 2 is not valid CSV"),
    ("a.csv", b"question;answer\nA;1,250\n", "line 2: .* comma may be a decimal point"),
    ("a.csv", b"question,answer,answer\nA,1,2\n", "'answer' appears 2 times"),
    ("a.csv", "question,answer\nÉ,1\n".encode("cp1252"), "line 2 has bytes that are not UTF-8"),
    ("a.csv", b"question,answer\n", "has no rows"),
    ("a.jsonl", b'{"prompt": [{"role": "usr", "content": "A"}], "label": 1}', "line 1: .* the role 'usr'"),
    ("a.csv", b"question;answer\nA;1 250,5\n", "line 2: .* is '1 250,5'"),
    ("a.json", b"", "has no rows"),
    ("a.parquet", b"PAR1 cut short", "cannot be read as Parquet"),
    ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("a.jsonl.gz", gzip.compress(GOOD_LINE, mtime=0)[:-9], "cannot be read"),
    ("a.xlsx", b"PK", r"must end in one of \.parquet"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BROKEN, ids=[cause for *_, cause in BROKEN])
def test_broken_files_name_the_place_and_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        load(str(tmp_path / name))


def folder_of(root, *names):
    """Make a data set in which each file holds its own name as the prompt."""
    for name in names:
        write(root / name, rows_of((name, "1")))
    return str(root)


@pytest.mark.parametrize(
    ("names", "options", "chosen"),
    [
        (["gsm8k_test.jsonl", "gsm8k_train.jsonl"], {}, [1]),
        (["gsm8k_test.jsonl", "gsm8k_train.jsonl", "val.jsonl"], {"evaluating": True}, [0]),
        (["train/0.csv", "validation/0.csv"], {"evaluating": True}, [1]),
        (["data/train-00001.parquet", "data/train-00000.parquet"], {"evaluating": True}, [1, 0]),
        (["contest.json", "dataset_infos.json", ".cache/x.json", "test.json"], {}, [0]),
        (["all/train.parquet", "cn/train.parquet", "en/train.parquet"], {}, [0]),
        (["all/train.parquet", "cn/train.parquet", "en/train.parquet"], {"subset": "en"}, [2]),
        (["aime.jsonl"], {"subset": "en", "evaluating": True}, [0]),
    ],
)
def test_a_folder_gives_one_subset_and_split(tmp_path, names, options, chosen):
    problems = load(folder_of(tmp_path, *names), **options)
    assert [problem.prompt for problem in problems] == [names[index] for index in chosen]


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        ([], {}, "has no data files"),
        (["cn/a.csv", "en/a.csv"], {}, r"subsets cn, en\. Choose one with data\.subset"),
        (["cn/a.csv", "en/a.csv"], {"subset": "eng"}, "Did you mean 'en'"),
        (["test.csv", "dev.csv"], {}, "no train split, only test and validation"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, names, options, cause):
    with pytest.raises(UserError, match=cause):
        load(folder_of(tmp_path, *names), **options)


def test_a_misspelt_file_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(folder_of(tmp_path, "data/aime.jsonl"))
    with pytest.raises(UserError, match=r"data\.path: .*Did you mean 'data/aime\.jsonl'"):
        load("data/amie.jsonl")


def test_importing_the_loader_is_cheap():
    heavy = "{'pyarrow', 'huggingface_hub', 'sympy', 'torch', 'transformers'}"
    source = f"import sys, nvfp4_rl.data.problems; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "set()\n"


quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)


@quick
@given(
    st.dictionaries(st.text("aé,;\"'\\\u2028\n{", max_size=6), st.integers(-999, 999), min_size=1, max_size=4),
    st.sampled_from(["parquet", "jsonl", "json", "csv"]),
)
def test_awkward_text_survives_every_format(tmp_path_factory, answers, suffix):
    pairs = [(f"{index}{text}?", answer) for index, (text, answer) in enumerate(answers.items())]
    source = write(tmp_path_factory.mktemp("set") / f"set.{suffix}", rows_of(*pairs))
    assert load(source) == [Problem(question, str(answer)) for question, answer in pairs]


@quick
@given(st.lists(st.lists(st.text("1:", min_size=1, max_size=2), min_size=1, max_size=3), min_size=1))
def test_parquet_folds_only_equal_conversations(tmp_path_factory, chats):
    rows = [{"prompt": [{"role": "user", "content": text} for text in chat], "label": 1} for chat in chats]
    problems = load(write(tmp_path_factory.mktemp("set") / "set.parquet", rows))
    loaded = [tuple(message.content for message in problem.prompt) for problem in problems]
    assert loaded == list(dict.fromkeys(map(tuple, chats)))
