import datetime as dt
import json
import pickle
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from nvfp4_rl.config.yaml_text import Unquoted
from nvfp4_rl.data import text_tables
from nvfp4_rl.distributed.codec import decode, encode
from nvfp4_rl.engine.requests import KeptSets
from nvfp4_rl.envs.problem import Message, Problem
from nvfp4_rl.errors import SettingError, UserError
from nvfp4_rl.rollout.episodes import Assignment, Group, Payload, Segment, SegmentHeader, Trajectory
from nvfp4_rl.rollout.prefixes import Prefix
from nvfp4_rl.train.guards import Verdict

KEYS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
CELLS = KEYS | st.dates() | st.times() | st.datetimes() | st.timedeltas() | st.decimals() | st.uuids()


def sent(value):
    return decode(encode(value))


@given(st.recursive(CELLS, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner)))
@example(["list", ["\ud83d\ude00", "\ud83d", [-0.0, 0.1], 2**70, range(2, 9), {1}, frozenset("a"), Counter({3: 2})]])
def test_plain_data_arrives_as_it_was(value):
    assert repr(sent(value)) == repr(value)


@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        (10**18 + 1, pa.timestamp("ns")),
        (10**18 + 1, pa.timestamp("ns", "Europe/Oslo")),
        (10**15, pa.timestamp("us", "UTC")),
        (10**12, pa.timestamp("ms", "+05:30")),
        (5, pa.duration("ns")),
        (5, pa.time64("us")),
        (dt.date(2020, 2, 29), pa.date32()),
        (Decimal("3.10"), pa.decimal128(5, 2)),
        (UUID(int=7).bytes, pa.uuid()),
        (np.float16(0.5), pa.float16()),
        ([("a", b"\xff")], pa.map_(pa.string(), pa.binary())),
    ],
    ids=str,
)
def test_any_cell_of_a_parquet_file(cell, kind):
    (value,) = pa.array([cell], kind).to_pylist()
    assert (type(sent(value)), sent(value), str(sent(value))) == (type(value), value, str(value))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float8_e4m3fn])
def test_tensors_of_any_kind_keep_their_values(dtype):
    whole = torch.rand(4, 6).mul(3).to(dtype)
    for tensor in (whole, whole.T, whole[1:, ::2], whole[:1, 0], whole[0, 0], whole[:0]):
        arrived = sent(tensor)
        assert (arrived.dtype, arrived.shape, arrived.tolist()) == (dtype, tensor.shape, tensor.tolist())


def test_arrays_keep_their_type_and_can_be_written_to():
    for array in (np.arange(6, dtype=np.int16).reshape(2, 3).T, np.zeros((0, 2)), np.array(1.5), np.float32(2)):
        arrived = sent(array)
        assert (type(arrived), repr(arrived)) == (type(array), repr(array))
    assert sent(np.zeros(2)).flags.writeable


def test_our_own_classes_need_no_list():
    number = text_tables._WrittenFloat(3.1)
    number.text = "3.10"
    problem = Problem([Message("user", "Hi")], row={"number": number, "text": Unquoted("no")})
    header = Trajectory("a", 0, [SegmentHeader(2, 1, Prefix(1, "f"))], Counter([3]), reward=1.0, owner=1)
    payloads = {header.key: Payload([Segment([5, 6], [1], [-0.5], [3], kept=KeptSets(bytearray(range(8)), [2]))])}
    group = Group(Assignment(1, problem, 2, 1.0, 0, shard=range(1)), [header], payloads=payloads)
    arrived = sent(group)
    assert arrived == group
    row = arrived.assignment.problem.row
    assert (str(row["number"]), row["number"], type(row["text"])) == ("3.10", 3.1, Unquoted)
    verdict = Verdict(*range(len(Verdict._fields)))
    assert repr(sent(verdict)) == repr(verdict)


@pytest.mark.parametrize(
    "error", [UserError("a"), SettingError("a.b", "c"), FloatingPointError("d"), torch.OutOfMemoryError("e")], ids=repr
)
def test_failures_keep_their_class_and_text(error):
    assert (type(sent(error)), str(sent(error))) == (type(error), str(error))


@dataclass
class Foreign:
    pass


@pytest.mark.parametrize("value", [Foreign(), print, np.array([None])], ids=["class", "function", "objects"])
def test_the_sender_is_told_what_cannot_be_sent(value):
    with pytest.raises(TypeError, match="cannot be sent to another rank"):
        encode([value])


@pytest.mark.parametrize(
    "tree",
    [
        ["object", "builtins", "print", None, ["dict", [], []]],
        ["object", __name__, "Foreign", None, ["dict", [], []]],
        ["object", "nvfp4_rl.distributed.codec", "Decimal", None, ["dict", [], []]],
        ["object", "nvfp4_rl.distributed.transport", "Bridge", None, ["dict", [], []]],
        ["object", "nvfp4_rl.__main__", "Anything", None, ["dict", [], []]],
        ["array", "|O", [0], [0, 0]],
    ],
    ids=lambda tree: str(tree[1:3]),
)
def test_nothing_else_is_built(tree):
    text = json.dumps(tree).encode()
    with pytest.raises(ValueError, match="which no rank sends"):
        decode(len(text).to_bytes(8) + text)


def test_a_pickle_is_no_message():
    with pytest.raises(ValueError):
        decode(pickle.dumps([1, 2, 3]))
