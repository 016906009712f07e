"""A call is read as the policy wrote it, or it has an error."""

import pickle
import time

import pytest

from nvfp4_rl import Reply, ToolCall
from nvfp4_rl.data.conversation import Conversation
from nvfp4_rl.errors import UserError
from tests.data.formats import TOOLS, chat_of, deepseek, tools_with

CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
TEXT_OR_NULL = {"anyOf": [{"type": "string"}, {"type": "null"}]}
DEFINITIONS = {"Point": {"type": "object"}, "a/b": {"type": "integer"}, "Loop": {"$ref": "#/$defs/Loop"}}


def read(family, text, tools=TOOLS, thought=""):
    chat = chat_of(family)
    return chat.read(chat.tokenizer.encode(text), thought, tools, earlier_calls=3)


def coder(body):
    return f"<tool_call>\n<function=f>\n{body}\n</function>\n</tool_call>"


def qwen(fields):
    return f'<tool_call>{{"name": "f", {fields}}}</tool_call>'


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT_OR_NULL, "48213", "48213"),
        (TEXT_OR_NULL, "3.10", "3.10"),
        (TEXT_OR_NULL, '"a"', '"a"'),
        (TEXT_OR_NULL, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "str"}, "null", "null"),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": ["string", "number"]}, "3", 3),
        ({"oneOf": [{"type": "integer"}, {"type": "null"}]}, " 7 ", 7),
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, "1.50", 1.5),
        ({"$ref": "#/$defs/Loop"}, "a", "a"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({"type": "boolean"}, "False", False),
        ({}, "[1]", [1]),
        ({"type": 5, "anyOf": "?", "enum": 1}, "007", "007"),
        ({"type": "string"}, "    a </parameter> b </tool_call>\n", "    a </parameter> b </tool_call>\n"),
    ],
)
def test_a_value_without_quotes_is_typed_by_its_schema(schema, text, value):
    tools = tools_with({"x": schema}, **{"$defs": DEFINITIONS})
    [call] = read("qwen coder", coder(f"<parameter=x>\n{text}\n</parameter>"), tools).tool_calls
    assert repr(call.arguments) == repr({"x": value})


@pytest.mark.parametrize(
    ("family", "text", "cause"),
    [
        ("qwen coder", coder("<parameter=text>\nOslo\n<parameter=times>\n3\n</parameter>"), "'text' is not closed"),
        ("qwen coder", coder("<parameter=text>\nOslo"), "'text' is not closed"),
        ("qwen coder", coder("times=3"), "neither a parameter nor"),
        ("qwen coder", coder("<parameter=times>three</parameter>"), "'times' is no integer"),
        ("qwen coder", coder("<parameter=more>[{'a': 1, 'a': 2}]</parameter>"), "'more' is no array"),
        ("qwen coder", coder("<parameter=times>1</parameter>" * 2), "'times' twice"),
        ("glm", "<tool_call>f<arg_key>text</arg_key><arg_value>a</arg_value>", "'text' is not closed"),
        ("glm", '<tool_call>f {"times": 1}</tool_call>', "neither a parameter nor"),
        ("qwen", qwen('"args": {"times": 1}'), "only a 'name' and 'arguments'"),
        ("qwen", qwen('"arguments": {}, "parameters": {"times": 1}'), "only a 'name' and 'arguments'"),
        ("qwen", qwen('"arguments": {"times": 1, "times": 2}'), "'times' twice"),
        ("qwen", qwen('"arguments": {"times": 1}}, "text": "a"'), "goes on after its end"),
        ("qwen", qwen('"arguments": {"times": NaN}'), "not finite"),
        ("qwen", qwen(r'"arguments": {"text": "\ud83d"}'), "half a character"),
        ("qwen", qwen(f'"arguments": {{"more": {"[" * 500}{"]" * 500}}}'), "nested"),
        ("qwen", qwen(f'"arguments": {{"text": "{CALL.removesuffix("</tool_call>")}"}}'), "not valid JSON"),
        ("mistral", "[TOOL_CALLS] []", "needs a 'name'"),
        ("deepseek v3.1", deepseek("<|tool call begin|>f<|tool sep|>{}{}<|tool call end|>"), "does not end"),
        ("deepseek r1", deepseek("<|tool calls begin|><|tool calls end|>"), "a tool's name"),
        ("kimi", "<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>[]<|tool_call_end|>", "an object"),
        ("llama", "<|python_tag|>print(1)", "not valid JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_a_call_that_cannot_be_read_whole_has_an_error_and_stays_in_the_content(family, text, cause):
    reply = read(family, text)
    [call] = reply.tool_calls
    assert cause in call.error
    assert (call.name, call.arguments, reply.content) == ("", {}, text)


@pytest.mark.parametrize(
    ("family", "text", "content", "names"),
    [
        ("qwen", f"<tool_call>{{f}}</tool_call>\n{CALL} Done.", "<tool_call>{f}</tool_call>\n Done.", ["", "f"]),
        ("granite", '<|tool_call|>[{"name": "f"}, {"x": 1}]', '{"x": 1}', ["f", ""]),
        ("granite", '<tool_call>[{"arguments": {}, "name": "f"}]', "", ["f"]),
        ("llama", '<|python_tag|>{"name": "f", "parameters": {}}; {"name": "g", "parameters": {}}', "", ["f", "g"]),
        ("llama", '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', []),
    ],
)
def test_only_the_calls_that_were_read_leave_the_content(family, text, content, names):
    reply = read(family, text)
    assert (reply.content, [call.name for call in reply.tool_calls]) == (content, names)


@pytest.mark.parametrize("arguments", ['"parameters": {"times": 1}', r'"arguments": "{\"times\": 1}"'])
def test_arguments_may_be_spelled_as_other_formats_do(arguments):
    assert read("qwen", qwen(arguments)).tool_calls == (ToolCall("f", {"times": 1}, "call00003"),)


@pytest.mark.parametrize(
    ("thought", "text", "reasoning", "content", "calls"),
    [
        ("", f"<think>\nHm.\n</think>\n\nSo.\n{CALL}", "Hm.", "So.", 1),
        ("<think>", f"{CALL}</think>\n\n  No.", CALL, "  No.", 0),
        ("", f"{CALL}</think>No.", CALL, "No.", 0),
        ("<think>", CALL, CALL, "", 0),
        ("", f"{CALL}<think>Hm.</think>{CALL}", "Hm.", "", 2),
        ("", qwen('"arguments": {"text": "<think>"}'), "", "", 1),
        ("<think>", "Hm.</think>" + qwen('"arguments": {"text": "</think><think>"}'), "Hm.", "", 1),
        ("", "\n a \n", "", "\n a \n", 0),
    ],
)
def test_a_call_within_a_thought_is_none_and_neither_is_a_thought_within_a_call(
    thought, text, reasoning, content, calls
):
    reply = pickle.loads(pickle.dumps(read("qwen", text, thought=thought)))
    assert (reply.reasoning, reply.content, len(reply.tool_calls)) == (reasoning, content, calls)
    assert reply == (text if "</think>" in text else thought + text)


def test_a_reply_that_was_not_sampled_is_all_content():
    assert [(each.content, each.reasoning) for each in (Reply(), Reply("a"))] == [("", ""), ("a", "")]


@pytest.mark.parametrize(("written", "id_"), [("functions.f:9", "functions.f:9"), ("f:9", "functions.f:3")])
def test_kimis_call_keeps_the_id_that_the_policy_gave_it(written, id_):
    reply = read("kimi", f"<|tool_call_begin|>{written}<|tool_call_argument_begin|>{{}}<|tool_call_end|>")
    assert reply.tool_calls == (ToolCall("f", {}, id_),)


def test_a_reply_that_repeats_a_tag_is_read_quickly():
    start = time.process_time()
    assert len(read("qwen", "<think>" + "<tool_call>" * 20_000 + "</think>" + CALL * 500).tool_calls) == 500
    assert time.process_time() - start < 5


def test_an_unknown_format_is_refused_before_anything_is_sampled_unless_nobody_reads_its_calls():
    chat = chat_of("unknown")
    with pytest.raises(UserError, match="a format that is not supported"):
        Conversation.open(chat, "Q", TOOLS)
    reply = Conversation.open(chat, "Q", TOOLS, needs_calls=False).replied(chat.tokenizer.encode("f({})")).reply
    assert (reply.content, reply.tool_calls) == ("f({})", ())
