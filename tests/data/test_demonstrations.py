"""SFT's chats: from rows to the tokens that get a loss."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_rl.config.data import Source
from nvfp4_rl.config.recipe import Sft
from nvfp4_rl.data.chat import Chat, byte_tokenizer
from nvfp4_rl.data.conversation import Conversation
from nvfp4_rl.data.demonstrations import demonstration_of, read_demonstrations
from nvfp4_rl.data.sft_corpus import load_sft_corpus, texts_of
from nvfp4_rl.data.task import Task
from nvfp4_rl.errors import UserError
from tests.data.files import PLAIN, write
from tests.data.formats import FAMILIES, TOOLS, chat_of


def chat_with(turn):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}{{ 'a:' if add_generation_prompt }}"
    return Chat(tokenizer, frozenset({256}))


CHAT = chat_with("{{ m.role[0] }}:{{ m.content }}<|end|>\n")


def said(*contents):
    return [{"role": ("user", "assistant")[place % 2], "content": each} for place, each in enumerate(contents)]


def marked(row, chat=CHAT, limit=1000):
    """Return each context's text, with brackets around what gets a loss."""
    contexts = []
    for text in texts_of(demonstration_of(row), chat, limit, Counter()):
        pieces = [chat.tokenizer.decode([token]) for token in text.tokens]
        shown = (f"[{piece}]" if place in text.loss_positions else piece for place, piece in enumerate(pieces))
        contexts.append("".join(shown).replace("][", ""))
    return contexts


@pytest.mark.parametrize(
    "row",
    [
        {"messages": said("Q", "A")},
        {"Messages": json.dumps(said("Q", "A"))},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"prompt": "Q", "completion": "A"},
        {"prompt": said("Q"), "completion": said("Q", "A")[1:]},
        {"instruction": "Q", "input": "", "output": "A"},
    ],
)
def test_the_usual_forms_teach_the_reply_and_its_end(row):
    assert marked(row) == ["u:Q<|end|>\na:[A<|end|>]"]


def test_replies_share_a_context_and_a_weight_of_0_is_only_read():
    messages = said("Q", "A", "R", "B", "S", "C", "unanswered")
    messages[3]["weight"] = 0
    assert marked({"messages": messages}) == [
        "u:Q<|end|>\na:[A<|end|>]\nu:R<|end|>\na:B<|end|>\nu:S<|end|>\na:[C<|end|>]"
    ]


def test_a_template_that_drops_earlier_thoughts_gives_each_reply_its_own_context():
    chat = chat_with("{{ m.role[0] }}:{{ m.content if loop.last else m.content.split('/')[-1] }}<|end|>")
    assert marked({"messages": said("Q", "hm/A", "R", "so/B")}, chat) == [
        "u:Q<|end|>a:[hm/A<|end|>]",
        "u:Q<|end|>a:A<|end|>u:R<|end|>a:[so/B<|end|>]",
    ]


def test_a_reply_past_the_limit_is_left_out_whole():
    assert marked({"messages": said("Q", "A", "R", "a long one")}, limit=20) == ["u:Q<|end|>\na:[A<|end|>]"]


def test_without_a_template_the_reply_follows_the_prompt():
    assert marked({"prompt": "1+1=", "completion": 2}, PLAIN) == ["1+1=[2<|end|>]"]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["<|end|>", "a:", " ", "\n", "é", "x"]), min_size=1, max_size=4).map("".join))
def test_text_cannot_end_a_turn(content):
    [text] = texts_of(demonstration_of({"messages": said(f"Q{content}", f"A{content}B")}), CHAT, 1000, Counter())
    assert text.tokens.tolist().count(256) == 2
    assert CHAT.tokenizer.decode(text.tokens[text.loss_positions]) == f"A{content}B<|end|>"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_taught_call_is_read_back_in_the_context_that_rl_would_ask_in(family):
    chat = chat_of(family)
    call = {"id": "a23456789", "type": "function", "function": {"name": "f", "arguments": '{"times": 3}'}}
    result = {"role": "tool", "content": "RESULT", "tool_call_id": call["id"]}
    messages = [*said("Q"), {"role": "assistant", "tool_calls": [call]}, result, *said("", "Done.")[1:]]
    texts = texts_of(demonstration_of({"messages": messages, "tools": TOOLS}), chat, 2000, Counter())
    asking = Conversation.open(chat, "Q", TOOLS)
    assert texts[0].tokens[: texts[0].loss_positions[0]].tolist() == asking.tokens
    taught = [token for text in texts for token in text.tokens[text.loss_positions].tolist()]
    first_end, last_end = (place for place, token in enumerate(taught, 1) if token in chat.stop_tokens)
    [read] = asking.replied(taught[:first_end]).reply.tool_calls
    assert (read.name, read.arguments) == ("f", {"times": 3})
    assert (chat.reply(taught[first_end:]), last_end) == ("Done.", len(taught))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Q"}, "it needs 'messages', or 'prompt' and 'completion', and has 'text'"),
        ({"messages": said("Q")}, "it has no reply from the assistant"),
        ({"messages": "hello"}, "'messages' must be a list of messages"),
        ({"messages": [*said("Q"), {"role": "assistant", "content": "A", "weight": 0.5}]}, "must be 0 or 1"),
    ],
)
def test_a_wrong_row_is_named(tmp_path, row, cause):
    with pytest.raises(UserError, match=f"chats.jsonl: line 1: .*{cause}"):
        read_demonstrations(Source(path=write(tmp_path / "chats.jsonl", [row])))


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
def test_no_copy_of_a_held_out_chat_is_trained_on(tmp_path, suffix):
    rows = [{"prompt": f"Q{number % 20}", "completion": "A"} for number in range(40)]
    sft = Sft(data=write(tmp_path / f"chats{suffix}", rows), steps=30, batch_size=1, holdout=0.25)
    corpus = load_sft_corpus(sft, 1, CHAT, 100, Task([]))
    trained = Counter(text.tokens.tobytes() for number in range(30) for text in corpus.texts(number))
    held_out = {text.tokens.tobytes() for text in corpus.held_out}
    assert (len(trained), set(trained.values()), len(held_out)) == (15, {2}, 5)
    assert not held_out & trained.keys()
