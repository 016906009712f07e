"""gpt-oss's replies, as OpenAI's guide to the format writes them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl import Message, math_reward
from nvfp4_rl.data.conversation import Conversation
from nvfp4_rl.data.corpus import generated_text
from tests.data.formats import TOOLS, chat_of
from tests.data.test_conversation import call, calling, text_of

THOUGHT = "<|channel|>analysis<|message|>Say to=functions.f here.<|end|><|start|>assistant"
CALLS = [
    '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"times": 2}<|call|>',
    '<|channel|>commentary to=functions.f<|constrain|>json<|message|>{"times": 2}<|call|>',
    ' to=functions.f<|channel|>commentary json<|message|>{"times": 2}<|call|>',
    '<|channel|>analysis to=functions.f code<|message|>{"times": 2}\n<|call|>',
]


def replied(text, conversation=None, tools=TOOLS):
    chat = chat_of("harmony")
    return (conversation or Conversation.open(chat, "Q", tools)).replied(chat.tokenizer.encode(text))


def test_only_a_call_or_a_return_ends_a_reply():
    chat = chat_of("harmony")
    assert set(chat.tokenizer.convert_ids_to_tokens(list(chat.ends_of_turn))) == {"<|call|>", "<|return|>"}


@pytest.mark.parametrize("text", CALLS)
def test_a_call_after_a_thought_and_a_preamble(text):
    reply = replied(f"{THOUGHT}<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant{text}").reply
    assert (reply.reasoning, reply.content) == ("Say to=functions.f here.", "Looking.")
    assert [(each.name, each.arguments, each.id) for each in reply.tool_calls] == [("f", {"times": 2}, "call00000")]


@pytest.mark.parametrize(
    "text",
    [
        '<|channel|>commentary to=functions.f json<|message|>{"times": <|call|>',
        '<|channel|>commentary to=functions.f json<|message|>{"times": 2} and more<|call|>',
        "<|channel|>analysis to=python code<|message|>print(1)<|call|>",
        "<|channel|>commentary to=functions.f",
    ],
)
def test_a_call_that_cannot_be_read_is_an_error_that_the_policy_hears(text):
    conversation = replied(text)
    [broken] = conversation.reply.tool_calls
    assert broken.error and conversation.reply.content.startswith("to=")
    assert "HEARD" in text_of(conversation.extended([broken.result("HEARD")]))


@pytest.mark.parametrize("tools", [TOOLS, ()])
def test_an_answer_is_the_final_channel(tools):
    reply = replied(f"{THOUGHT}<|channel|>final<|message|>It is to=7.<|return|>", tools=tools).reply
    assert (reply.reasoning, reply.content, reply.tool_calls) == ("Say to=functions.f here.", "It is to=7.", ())


def test_a_result_within_a_thought_earns_nothing():
    thinking = r"<|channel|>analysis<|message|>\boxed{7}"
    assert (replied(thinking).reply.content, math_reward(replied(thinking).reply, "7")) == ("", 0)
    assert math_reward(replied(rf"{THOUGHT}<|channel|>final<|message|>\boxed{{7}}<|return|>").reply, "7") == 1


@pytest.mark.parametrize("header", ["commentary", "commentary to=python", "analysis to=python code"])
def test_a_result_in_another_channel_earns_nothing(header):
    assert math_reward(rf"<|channel|>{header}<|message|>\boxed{{7}}<|call|>", "7") == 0


def test_turns_keep_the_sampled_tokens_and_a_return_becomes_an_end():
    asked = replied(THOUGHT + CALLS[0])
    answered = asked.extended([asked.reply.tool_calls[0].result("R")])
    assert (
        text_of(answered) == text_of(asked) + "<|start|>functions.f to=assistant<|message|>R<|end|><|start|>assistant"
    )
    final = "<|channel|>final<|message|>A"
    again = replied(f"{final}<|return|>", answered).extended("Q")
    assert text_of(again) == f"{text_of(answered)}{final}<|end|><|start|>user<|message|>Q<|end|><|start|>assistant"


def test_calls_that_a_prompt_has_side_by_side_each_come_before_their_result():
    results = [Message("tool", f"of {name}", {"tool_call_id": name}) for name in "gf"]
    chat = [Message("user", "Q"), calling(*(call({}, name, name) for name in "fg")), *results]
    text = text_of(Conversation.open(chat_of("harmony"), chat, TOOLS))
    places = [
        text.index(part.replace("X", name))
        for name in "gf"
        for part in ("to=functions.X", "X to=assistant<|message|>of X")
    ]
    assert places == sorted(places)


def test_a_demonstration_teaches_its_reasoning():
    messages = [Message("user", "Q"), Message("assistant", "A", {"reasoning_content": "T"})]
    _, reply = chat_of("harmony").demonstrated(messages, (), None)
    assert reply == "<|channel|>analysis<|message|>T<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>"


def test_a_generated_reply_is_taught_as_a_final_message():
    chat = chat_of("harmony")
    text = generated_text("generated:addition", chat, "seed")
    taught = chat.tokenizer.decode(text.tokens[text.loss_positions])
    assert re.fullmatch(r"<\|channel\|>final<\|message\|>\d+<\|return\|>", taught)


MARKUP = [
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|start|>",
    "assistant",
    "analysis",
    "final",
    " to=",
    "functions.f",
    "{}",
]


@given(st.lists(st.tuples(st.lists(st.sampled_from([*MARKUP, *CALLS]), max_size=6), st.booleans()), max_size=3))
def test_nothing_that_the_policy_samples_ends_a_chat(turns):
    conversation = Conversation.open(chat_of("harmony"), "Q", TOOLS)
    for pieces, hears_tools in turns:
        before = replied("".join(pieces), conversation)
        results = [each.result("HEARD") for each in before.reply.tool_calls if hears_tools]
        conversation = before.extended(results or "HEARD")
        added = conversation.chat.tokenizer.decode(conversation.tokens[len(before.tokens) - 1 :])
        assert added.count("HEARD") == max(len(results), 1)
