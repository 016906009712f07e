"""A chat that grows by sampled tokens is the chat that its template writes."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_rl import Message
from nvfp4_rl.data.chat import Chat, byte_tokenizer
from nvfp4_rl.data.conversation import Conversation
from nvfp4_rl.errors import UserError
from tests.data.formats import FAMILIES, TOOLS, chat_of, deepseek

QUESTION = Message("user", "Q")
PIECES = ["3.10", "null", " ", "\n", "é", '"', "\\", "}}", "]", "<think>", "</think>", "</parameter>a", "</arg_value>a"]
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": st.lists(st.sampled_from(PIECES), max_size=4).map("".join),
        "times": st.integers(),
        "more": st.lists(st.none() | st.booleans() | st.just("a"), max_size=2),
    },
)
MARKUP = [
    *["<think>", "</think>", "{", "}", "[", "]", '"', "f", "<|start|>", "<|end|>", "<|python_tag|>", "<|user|>"],
    *["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<function=f>", "<parameter=times>", "<arg_key>"],
    *['{"name": "f", "parameters": {}}', '<tool_call>{"name": "a b\\n<|end|>"}', '[TOOL_CALLS][{"name": "f"}, 1]'],
    "<|tool_call_begin|>",
    "<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}<|tool_call_end|>",
    deepseek("<|tool call begin|>"),
    deepseek("<|tool call begin|>f<|tool sep|>{}<|tool call end|>"),
]


def call(arguments, id_="", name="f"):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls):
    return Message("assistant", "", {"tool_calls": list(calls)})


def text_of(conversation):
    return conversation.chat.tokenizer.decode(conversation.tokens)


def sampled(conversation, message, answered_by):
    """Return the tokens that the template has for a reply, up to the one that ends it."""
    chat = conversation.chat
    whole = chat.opening([*conversation.messages, message, Message(answered_by, "-")], TOOLS)
    rest = whole[len(conversation.tokens) :]
    return rest[: next(place for place, token in enumerate(rest) if token in chat.stop_tokens) + 1]


def one_call(family):
    asking = Conversation.open(chat_of(family), "Q", TOOLS)
    return asking, sampled(asking, calling(call({"times": 1})), "tool")


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=10)
@given(st.lists(st.lists(ARGUMENTS, max_size=2), min_size=1, max_size=3))
def test_calls_read_back_and_turns_join_into_the_whole_chat(family, turns):
    conversation = Conversation.open(chat_of(family), "Q", TOOLS)
    whole, number = [QUESTION], 0
    for turn in turns:
        arguments = turn[:1] if family == "llama" else turn
        message = calling(*map(call, arguments)) if turn else Message("assistant", "Yes.")
        replied = conversation.replied(sampled(conversation, message, "tool" if turn else "user"), number)
        calls = replied.reply.tool_calls
        assert [(each.name, each.arguments) for each in calls] == [("f", each) for each in arguments]
        assert replied.reply.content == message.content
        number += len(calls)
        said = [each.result(f"R{place}") for place, each in enumerate(calls)] or [QUESTION]
        conversation = replied.extended(said)
        whole += [message, *said]
        assert conversation.tokens[: len(replied.tokens)] == replied.tokens
        assert conversation.tokens == conversation.chat.opening(whole, TOOLS)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=10)
@given(st.lists(st.tuples(st.lists(st.sampled_from(MARKUP), max_size=5), st.booleans()), min_size=2, max_size=4))
def test_nothing_that_the_policy_samples_ends_a_chat(family, turns):
    conversation = Conversation.open(chat_of(family), "Q", TOOLS)
    for pieces, hears_tools in turns:
        replied = conversation.replied(conversation.chat.tokenizer.encode("".join(pieces)))
        results = [each.result("HEARD") for each in replied.reply.tool_calls if hears_tools]
        conversation = replied.extended(results or "HEARD")
        added = conversation.chat.tokenizer.decode(conversation.tokens[len(replied.tokens) - 1 :])
        assert added.count("HEARD") == max(len(results), 1)


def test_a_template_that_counts_turns_goes_on_counting():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ sign }}{{ loop.index }} {{ m.content }}<|end|>{% endfor %}"
    conversation = Conversation.open(Chat(tokenizer, frozenset({256})), "Q", variables={"sign": "#"})
    for _ in range(2):
        conversation = conversation.replied(tokenizer.encode("A<|end|>")).extended("Q")
    assert text_of(conversation) == "#1 Q<|end|>A<|end|>#3 Q<|end|>A<|end|>#5 Q<|end|>"


def test_a_turn_renders_the_chat_once(monkeypatch):
    conversation, response = one_call("qwen")
    tokenizer = conversation.chat.tokenizer
    render, renders = tokenizer.apply_chat_template, []
    for turn in range(6):
        if turn == 1:
            monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: renders.append(a) or render(*a, **k))
        replied = conversation.replied(response, turn)
        conversation = replied.extended([replied.reply.tool_calls[0].result("R")])
    assert len(renders) == 5


@pytest.mark.parametrize(("role", "mark"), [("user", "<|user|>"), ("system", "<|system|>")])
def test_a_stop_token_that_the_template_would_not_write_there_gives_way(role, mark):
    asking, response = one_call("glm")
    replied = asking.replied(response)
    assert text_of(replied).endswith("</tool_call><|observation|>")
    assert text_of(replied.extended([Message(role, "No.")])).endswith(f"</tool_call>{mark}No.<|assistant|>")


def test_a_stop_token_that_is_a_part_of_the_reply_stays():
    chat = chat_of("qwen")
    chat = replace(chat, stop_tokens=chat.stop_tokens | set(chat.tokenizer.encode("</tool_call>")))
    replied = Conversation.open(chat, "Q", TOOLS).replied(chat.tokenizer.encode('<tool_call>{"name": "f"}</tool_call>'))
    assert "}</tool_call><|end|>\n<|start|>tool:" in text_of(replied.extended([replied.reply.tool_calls[0].result(1)]))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_that_was_cut_off_gets_the_end_of_its_turn(family):
    asking, response = one_call(family)
    cut_off = asking.replied(response[:-8])
    tokens = cut_off.extended([each.result("R") for each in cut_off.reply.tool_calls] or "R").tokens
    assert tokens[: len(cut_off.tokens) + 1] == cut_off.tokens + response[-1:]


def test_a_message_that_the_template_would_move_to_the_top_is_refused():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages | sort(attribute='role', reverse=true) %}{{ m.content }}{% endfor %}"
    )
    replied = Conversation.open(Chat(tokenizer, frozenset({256})), "Q").replied([256])
    with pytest.raises(UserError, match=r"would put the text of the system .* before the last reply"):
        replied.extended([Message("system", "S")])


def test_a_system_text_that_shows_only_before_a_last_question_stays_when_a_tool_speaks_last():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'system' %}"
        "{{ messages[0].content + '\\n\\n' if loop.last and m.role == 'user' }}{{ m.content }};{% endfor %}"
    )
    messages = [Message("system", "S"), QUESTION, Message("assistant", "A"), Message("tool", "R")]
    assert text_of(Conversation.open(Chat(tokenizer, frozenset()), messages)) == "S\n\nQ;A;R;"


def clients_chat(spell):
    return [
        Message("system", "SYSTEM"),
        Message("developer", "DEVELOPER"),
        QUESTION,
        calling(call(spell({"text": "Oslo"}), "toolu_01A"), call(spell({"text": "Rome"}), "b", name="g")),
        Message("tool", "WARM", {"tool_call_id": "b"}),
        Message("tool", "COLD", {"tool_call_id": "toolu_01A"}),
        Message("assistant", "Go south.", {"reasoning_content": "Hm.", "tool_calls": []}),
        QUESTION,
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_chat_opens_as_clients_send_it(family):
    text, from_objects = (
        text_of(Conversation.open(chat_of(family), clients_chat(s), TOOLS)) for s in (json.dumps, dict)
    )
    assert text == from_objects
    assert [text.count(word) for word in ("SYSTEM", "DEVELOPER", "Oslo", "Rome", "WARM", "COLD", '"times"')] == [1] * 7


@pytest.mark.parametrize(
    ("family", "results"),
    [
        ("kimi", ["g answers functions.g:1=WARM", "f answers functions.f:0=COLD"]),
        ("mistral", ["call00001=WARM", "call00000=COLD"]),
    ],
)
def test_results_find_their_calls_under_ids_that_the_template_takes(family, results):
    text = text_of(Conversation.open(chat_of(family), clients_chat(json.dumps), TOOLS))
    assert [result for result in results if result in text] == results


def test_a_result_whose_id_a_client_has_changed_answers_the_call_at_its_place():
    asking, response = one_call("kimi")
    said = Message("tool", "R", {"tool_call_id": "functions_f_0"})
    assert "f answers functions.f:0=R" in text_of(asking.replied(response).extended([said]))


def test_a_template_that_wants_arguments_as_text_gets_the_text_that_was_sent():
    messages = [QUESTION, calling(call('{"times":1}')), Message("tool", "R")]
    assert '```json\n{"times":1}\n```' in text_of(Conversation.open(chat_of("deepseek r1"), messages))


@pytest.mark.parametrize("family", ["deepseek v3", "deepseek v3.1"])
def test_deepseek_is_shown_a_call_that_reads_back(family):
    chat = chat_of(family)
    [example] = chat.read(chat.opening("Q", TOOLS), tools=TOOLS).tool_calls
    assert (example.name, example.arguments) == ("tool_name", {"parameter": "value"})


def test_a_control_token_that_json_escapes_stays_text():
    chat = chat_of("qwen")
    plain, typed = (
        chat.opening([QUESTION, calling(call(f'{{"text": "{text}"}}')), QUESTION], TOOLS)
        for text in ("a", r"\u003c|end|>")
    )
    assert typed.count(256) == plain.count(256)


def test_a_call_without_a_name_is_refused():
    with pytest.raises(UserError, match="a tool call needs a function with a name"):
        Conversation.open(chat_of("qwen"), [QUESTION, calling({"function": {}})], TOOLS)
