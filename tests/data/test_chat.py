"""Chat templates and stop strings."""

import datetime
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl import Message, math_reward
from nvfp4_rl.data.chat import Chat, byte_tokenizer, with_system_prompt
from nvfp4_rl.data.conversation import Conversation
from nvfp4_rl.errors import UserError
from tests.data.files import PLAIN, load, write

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ mood }}{% endif %}"
)
# As Qwen3's does, it passes over a role that it does not know.
KNOWN_ROLES = "{% for m in messages if m.role in ('system', 'user') %}[{{ m.role }}]{{ m.content }}{% endfor %}"
SCHEMA = {"properties": {"text": {"type": "string"}, "times": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "say", "parameters": SCHEMA}}]


def chat_with(template, **options):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return Chat(tokenizer, frozenset({256}), **options)


def opening(chat, *arguments):
    return chat.tokenizer.decode(chat.opening(*arguments))


def test_a_developers_message_reaches_the_model():
    prompt = [Message("developer", "Be brief."), Message("user", "Q")]
    assert opening(chat_with(KNOWN_ROLES), prompt) == "[system]Be brief.[user]Q"
    assert opening(chat_with(TEMPLATE), prompt).startswith("[developer]Be brief.")


def test_tool_calls_in_a_prompt_reach_the_model_or_are_refused(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "say", "arguments": '{"text": "hi"}'}}
    messages = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "said", "tool_call_id": "1"},
    ]
    [problem] = load(write(tmp_path / "a.parquet", [{"prompt": messages, "label": "1"}]))
    shown = opening(Chat(byte_tokenizer(), frozenset({256})), problem.prompt)
    assert '<tool_call>{"name": "say", "arguments": {"text": "hi"}}</tool_call><|end|>t:said' in shown
    with pytest.raises(UserError, match="would drop the tool_calls of the assistant"):
        chat_with(TEMPLATE).opening(problem.prompt)
    with pytest.raises(UserError, match=r"only with data\.chat_template=true"):
        PLAIN.opening(problem.prompt)


def test_tools_that_a_template_would_not_show_are_refused():
    with pytest.raises(UserError, match="has no place for tools"):
        chat_with(TEMPLATE).opening("Q", TOOLS)


def test_half_a_character_from_json_is_replaced():
    assert opening(PLAIN, json.loads(r'"a\ud83d \ud83d\ude00"')) == "a\ufffd \U0001f600"


def test_an_id_that_the_tokenizer_lacks_does_not_join_two_digits():
    chat = Chat(byte_tokenizer(), frozenset())
    four, two = chat.tokenizer.encode("42")
    assert chat.reply([four, 300, two]) == "4\ufffd2"


def test_a_system_prompt_comes_first_in_one_message():
    assert with_system_prompt("Q", "S") == (Message("system", "S"), Message("user", "Q"))
    own = [Message("system", "Own"), Message("user", "Q")]
    assert with_system_prompt(own, "S") == (Message("system", "S\n\nOwn"), Message("user", "Q"))


def test_a_template_takes_the_runs_date_for_today():
    template = "\n{{ 'On ' + strftime_now('%B %-d, %Y') + ': ' }}{{ messages[0].content }}"
    assert opening(chat_with(template, today=datetime.date(2001, 2, 3)), "%Y?") == "\nOn February 3, 2001: %Y?"


@given(st.text("ab é", max_size=12), st.text("ab é", max_size=12), st.text("abé", min_size=1, max_size=3))
def test_a_stop_string_ends_a_response_at_its_first_occurrence_after_the_prompt(prompt, response, stop):
    chat = replace(PLAIN, stop_strings=[stop])
    start = len(prompt.encode())
    tokens = chat.tokenizer.encode(prompt + response)
    ends = [end for end in range(start + 1, len(tokens) + 1) if chat.has_stop_string(tokens[:end], start)]
    before, found, _ = response.partition(stop)
    assert [chat.reply(tokens[start:end]) for end in ends[:1]] == ([before + stop] if found else [])


def test_a_reply_ends_with_a_stop_string_that_lies_within_its_last_token():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["er>\n\nSo"])
    chat = Chat(tokenizer, frozenset(), template=False, stop_strings=["</answer>"])
    assert chat.reply(tokenizer.encode("4</answer>\n\nSo")) == "4</answer>"


@pytest.mark.parametrize("reply", ["yes<|end|>", "yes"], ids=["stopped", "cut off"])
def test_turns_join_into_what_the_template_writes(reply):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    chat = Chat(tokenizer, frozenset({256}), template_kwargs={"mood": "!"})
    tokens = Conversation.open(chat, "Q").replied(tokenizer.encode(reply)).extended("sure?").tokens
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
        ("[THINK]", "Q", r"So \boxed{42}. Let me check", 0),
        ("[THINK]", "Q", r"It is 6 * 7.[/THINK]\boxed{42}", 1),
        ("", "Reason after <think>", r"\boxed{42}", 1),
        ("", "Q", r"<think>So \boxed{42}. Let me check", 0),
    ],
)
def test_a_thought_that_never_closes_scores_0_wherever_it_was_opened(ending, question, response, reward):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    chat = Chat(tokenizer, frozenset({256}), template_kwargs={"mood": ending})
    reply = chat.reply(tokenizer.encode(response), chat.opened_thought(question))
    assert math_reward(reply, "42") == reward
    assert reply == response or not reward


def test_whether_a_reply_begins_within_a_thought_depends_on_its_own_prompt():
    chat = chat_with(TEMPLATE + "{% if messages[-1].role == 'user' and not quick %}<think>{% endif %}")
    first = Conversation.open(chat, "Q").replied([256])
    assert first.thought == first.extended("More?").thought == "<think>"
    assert first.extended([Message("tool", "42 <think>")]).thought == ""
    assert chat.opened_thought("Q", variables={"quick": True}) == ""


@pytest.mark.parametrize(
    ("thought", "stop", "in_thoughts", "expected"),
    [
        ("<think>", "</answer>", False, "End with </answer></think><answer>4</answer>"),
        ("<think>", "</answer>", True, "End with </answer>"),
        ("<think>", "</think>", False, "End with </answer></think>"),
        ("", "</answer>", False, "End with </answer>"),
    ],
)
def test_a_stop_string_within_a_thought_ends_nothing(thought, stop, in_thoughts, expected):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["</think>", "</answer>"])
    chat = Chat(tokenizer, frozenset(), stop_strings=[stop], stop_in_thoughts=in_thoughts)
    tokens = tokenizer.encode("End with </answer></think><answer>4</answer> and on")
    end = next(end for end in range(1, len(tokens)) if chat.has_stop_string(tokens[:end], thought=thought))
    assert tokenizer.decode(tokens[:end]) == expected


def test_the_token_after_a_reply_in_the_template_ends_one():
    assert chat_with(TEMPLATE).ends_of_turn == {256}
    assert chat_with(TEMPLATE.replace("<|end|>", "")).ends_of_turn == set()
    assert PLAIN.ends_of_turn == set()
