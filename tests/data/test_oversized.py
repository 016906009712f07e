"""Input that is too large is refused, or left out, in little memory."""

import gzip
import resource

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.data import text_tables
from nvfp4_rl.errors import UserError
from tests import forked
from tests.data.files import PLAIN, SUMS, load, write


def with_2_gib_to_spare():
    limit = psutil.Process().memory_info().vms + (2 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def test_a_huge_prompt_is_left_out_without_being_tokenized_whole(tmp_path):
    data = write(tmp_path / "a.jsonl", [*SUMS, {"question": "word " * 4_000_000, "answer": "1"}])
    said = forked.train(tmp_path / "run", "steps=1", f"data.path={data}", before=with_2_gib_to_spare).stdout
    assert "left out 1 of 21 prompts" in said


def test_a_long_text_that_fits_is_tokenized_whole():
    text = "é" * 70_000
    assert PLAIN.opening(text, limit=140_000) == PLAIN.tokenizer.encode(text)
    assert len(PLAIN.opening(text, limit=139_999)) > 139_999


@pytest.mark.parametrize(("unit", "cause"), [(b"\n", "are all blank"), (b"x", "unpacks to over 300 times its size")])
def test_a_small_file_that_unpacks_to_gigabytes_is_refused(tmp_path, unit, cause):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(unit * (16 << 20)) * 256)
    with pytest.raises(UserError, match=cause):
        load(tmp_path / "a.jsonl.gz")


def test_a_line_of_a_gigabyte_is_refused(tmp_path):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.write(b'{"question": "Q", "answer": 1}\n{"question": "')
        file.truncate(1 << 30)
    result = forked.train(tmp_path / "run", f"data.path={tmp_path}/a.jsonl", before=with_2_gib_to_spare, check=False)
    assert (result.returncode, result.stdout.count("\n")) == (2, 1)
    assert "line 2 has over 400 MiB" in result.stdout


@given(st.lists(st.text("a\r\n", max_size=4)))
def test_lines_do_not_depend_on_where_chunks_end(chunks):
    expected = [f"{line}\n" for line in ("".join(chunks) + "z").splitlines()]
    assert list(text_tables.lines_of([*chunks, "z"])) == expected
