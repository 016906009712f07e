"""The real `openai` and `anthropic` clients, against our server."""

import json
import os
import socket
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.endpoint import server
from nvfp4_rl.endpoint.clients import Agents, Guests
from nvfp4_rl.endpoint.queries import Query
from nvfp4_rl.engine.rules import Rules
from nvfp4_rl.errors import UserError
from tests.endpoint.scripted import CHAT, END, decode, serving
from tests.processes import listening_addresses, wait_until

RULES = Rules(max_tokens=200, max_length=400)
HI = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
ANTHROPIC_TOOLS = [{"name": "add", "input_schema": SCHEMA}]
# No template writes a call with this spacing, so only the sampled tokens have it.
CALL = '<think>Hm.</think>So:<tool_call>{"arguments":  {"b": "é", "a": 1}, "name": "add"}</tool_call><|end|>'


def agents(**options):
    return Agents(**{"rules": RULES, "temperature": 0.7, "seed": "s", "max_replies": 99} | options)


@pytest.fixture
def served():
    with serving(agents(), max_request_mib=1) as served:
        yield served


def chat(served, messages=HI, stream=False, key=None, **options):
    completions = served.openai(key).chat.completions
    if not stream:
        return completions.create(model="m", messages=messages, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in completions.create(model="m", messages=messages, stream=True, stream_options=usage, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def message(served, messages=HI, stream=False, key=None, **options):
    options = {"model": "m", "max_tokens": 200, "messages": messages} | options
    if not stream:
        return served.anthropic(key).messages.create(**options)
    with served.anthropic(key).messages.stream(**options) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_openai_gets_a_call_and_its_result_extends_the_sampled_tokens(served, stream):
    served.policy.will_say(CALL, "2<|end|>")
    first = chat(served, stream=stream, tools=TOOLS)
    [choice] = first.choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
        "tool_calls",
        "So:",
        "Hm.",
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1, "b": "é"})
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (11, len(CALL.encode()) - 6)

    rewritten = {"id": call.id, "type": "function", "function": {"name": "add", "arguments": '{"a":1,"b":"\\u00e9"}'}}
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "R"}]}
    later = [*HI, {"role": "assistant", "content": "So:\n", "tool_calls": [rewritten]}, result]
    [choice] = chat(served, later, stream, tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "2")
    assert served.prompts == ["add u:hi<|end|>a:", f"add u:hi<|end|>a:{CALL}t:R<|end|>a:"]


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic_gets_a_call_and_its_result_extends_the_sampled_tokens(served, stream):
    def system(nonce):
        return [{"type": "text", "text": f"x-anthropic-billing-header: cch={nonce};"}, {"type": "text", "text": "S"}]

    served.policy.will_say(CALL, "2<|end|>")
    first = message(served, stream=stream, tools=ANTHROPIC_TOOLS, system=system(1))
    thinking, text, call = first.content
    assert (first.stop_reason, thinking.thinking, text.text) == ("tool_use", "Hm.", "So:")
    assert (call.name, call.input, first.usage.input_tokens) == ("add", {"a": 1, "b": "é"}, 15)

    answer = [{"type": "tool_result", "tool_use_id": call.id, "content": "R"}, {"type": "text", "text": "On."}]
    later = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": answer}]
    second = message(served, later, stream, tools=ANTHROPIC_TOOLS, system=system(2))
    assert (second.stop_reason, second.content[0].text, second.usage.output_tokens) == ("end_turn", "2", 2)
    assert served.prompts[1] == f"add s:S<|end|>u:hi<|end|>a:{CALL}t:R<|end|>u:On.<|end|>a:"


def test_bytes_that_are_no_text_are_kept_until_the_client_rewrites_the_chat(served):
    halves = [*CHAT.tokenizer.encode("<think>A</think>"), CHAT.tokenizer.encode("é")[0], END]
    served.policy.will_say(halves, *["<|end|>"] * 5)
    reply = chat(served).choices[0].message.model_dump(exclude_none=True)
    more = {"role": "user", "content": "more"}
    chats = [
        [*HI, reply, more],
        [*HI, reply | {"content": "other"}, more],
        [*HI, reply | {"reasoning_content": "B"}, more],
        [{"role": "user", "content": "ho"}, reply, more],
    ]
    for messages in chats:
        chat(served, messages)
    chat(served, chats[0], tools=TOOLS)
    first, *later = (request.prompt for request in served.policy.requests)
    assert [each[: len(first + halves)] == first + halves for each in later] == [True, False, False, False, False]


def test_limits_stop_strings_token_ids_and_log_probabilities(served):
    served.policy.will_say("abcdef", "ab##cd", "ab##cd", "x" * 300, "a<|end|>", "bc<|end|>")
    response = chat(served, max_tokens=3, logprobs=True, extra_body={"return_token_ids": True}, temperature=0)
    [choice] = response.choices
    assert (choice.finish_reason, choice.message.content) == ("length", "abc")
    assert [(each.token, each.logprob) for each in choice.logprobs.content] == [("a", 0), ("b", -1 / 8), ("c", -2 / 8)]
    assert decode(response.prompt_token_ids + choice.token_ids) == "u:hi<|end|>a:abc"
    assert chat(served, stop="##").choices[0].message.content == "ab"
    stopped = message(served, stop_sequences=["##"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("ab", "stop_sequence", "##")
    assert message(served, max_tokens=9999).usage.output_tokens == RULES.max_tokens
    assert [each.message.content for each in chat(served, n=2, stream=True).choices] == ["a", "bc"]
    assert {request.sampling.temperature for request in served.policy.requests} == {0.7}
    assert len({seed for request in served.policy.requests for seed in request.seeds}) == 6
    assert [each.is_truncated for each in served.client.replies()] == [False, False, False, True, False, False]


def test_the_token_route_and_the_routes_that_sample_nothing(served):
    served.policy.will_say([7, 8, 9])
    body = {"token_ids": [1, 2], "sampling_params": {"stop_token_ids": [8], "logprobs": 1}}
    [choice] = served.post("/inference/v1/generate", json=body).json()["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == ([7, 8], "stop")
    assert choice["logprobs"]["content"][1] == {"token": "token_id:8", "logprob": -1 / 8}
    assert [(each.id, each.max_model_len) for each in served.openai().models.list()] == [("policy", 400)]
    assert served.anthropic().messages.count_tokens(model="m", messages=HI).input_tokens == 7
    assert len(served.policy.requests) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_context_that_is_too_long_is_refused_as_each_client_expects(served, stream):
    long = [{"role": "user", "content": "x" * 395}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 400 tokens") as refused:
        chat(served, long, stream)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 400 tokens > 399 maximum"):
        message(served, long, stream)


def test_a_wrong_or_finished_key_is_refused(served):
    for key in ("sk-other", served.key[:-1], "."):
        with pytest.raises(openai.AuthenticationError):
            chat(served, key=key)
    with served.stepping:
        served.service.dismiss(served.client)
    with pytest.raises(anthropic.AuthenticationError):
        message(served)
    assert not served.policy.requests


def test_it_listens_on_loopback_and_names_a_port_that_is_taken(served):
    assert listening_addresses(os.getpid()) == {"127.0.0.1"}
    port = urlsplit(served.base_url).port
    with pytest.raises(UserError, match=f"cannot listen on 127.0.0.1, port {port}"), serving(agents(), port=port):
        pass


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/chat/completions", {"messages": []}, "messages: List should have at least 1"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "be 'text'"),
        ("/v1/chat/completions", {"messages": HI, "tool_choice": "required"}, "tool_choice would constrain"),
        ("/v1/chat/completions", {"messages": HI, "response_format": {"type": "json_object"}}, "response_format"),
        ("/v1/chat/completions", {"messages": HI, "top_logprobs": 5}, "top_logprobs"),
        ("/v1/chat/completions", {"messages": HI, "chat_template_kwargs": {"chat_template": "x"}}, "no variable"),
        ("/v1/chat/completions", {"messages": HI, "n": 100}, "has had its 99 replies"),
        ("/v1/messages", {"messages": [*HI, {"role": "assistant", "content": "{"}]}, "last message from the assistant"),
        ("/inference/v1/generate", {"token_ids": [257]}, "the vocabulary has 257 tokens"),
        ("/inference/v1/generate", {"token_ids": [-1]}, "token_ids[0]"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(served, path, body, cause):
    response = served.post(path, json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_request_that_is_too_large_or_no_json_is_refused(served):
    chunks = iter([b" " * (1 << 19)] * 3)
    contents = [b" " * (1 << 20) + b"{}", chunks, b"\xff{", b"[" * 100_000]
    assert [served.post("/v1/messages", content=each).status_code for each in contents] == [413, 413, 400, 400]
    assert served.post("/v1/responses", json={}).status_code == 404


def test_no_json_is_a_fault_of_the_servers(served):
    words = st.sampled_from(["role", "content", "user", "assistant", "tool", "type", "text", "function", "name"])
    values = st.recursive(
        st.none() | st.integers() | words, lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=8
    )
    call = {"function": st.fixed_dictionaries({"name": words, "arguments": values})}
    extras = {"content": values | words, "tool_calls": st.lists(st.fixed_dictionaries(call)), "name": values}
    messages = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "tool"])}, optional=extras)

    @given(st.lists(messages, max_size=4), values, st.sampled_from(["/v1/chat/completions", "/v1/messages"]))
    def check(messages, schema, path):
        served.policy.will_say(CALL)
        function = {"name": "add", "parameters": {"properties": schema}}
        tool = {"type": "function", "function": function, "name": "add", "input_schema": function["parameters"]}
        assert served.post(path, json={"messages": messages, "tools": [tool]}).status_code in (200, 400)

    check()


def test_a_client_that_goes_away_frees_its_place_and_is_not_trained_on(served):
    served.policy.will_say("never ends", "fine<|end|>")
    body = json.dumps({"messages": HI})
    head = f"POST /v1/messages HTTP/1.1\r\nHost: x\r\nx-api-key: {served.key}\r\nContent-Length: {len(body)}\r\n\r\n"
    address = "127.0.0.1", urlsplit(served.base_url).port
    with socket.create_connection(address) as unfinished, socket.create_connection(address) as rubbish:
        unfinished.sendall(head.encode())
        rubbish.sendall(b"\x00\xff not HTTP\r\n\r\n")
        with socket.create_connection(address) as leaving:
            leaving.sendall((head + body).encode())
            wait_until(lambda: served.policy.running)
        wait_until(lambda: not served.policy.running)
        assert chat(served).choices[0].message.content == "fine"
    assert [each.text for each in served.client.replies()] == ["fine"]


def test_guests_choose_how_to_sample_and_see_a_reply_while_it_grows():
    thought, text = "Let me think about it. " * 3, "This is what I have found. " * 3
    with serving(Guests(rules=RULES, temperature=0.7)) as served:
        served.policy.will_say(f"<think>{thought}</think>{text}")
        with served.anthropic().messages.stream(
            model="m", max_tokens=200, messages=HI, extra_body={"temperature": 0.1, "top_k": 5}
        ) as events:
            assert text.startswith(next(iter(events.text_stream)))
            [script] = served.policy.running.values()
            script.append(END)
            thinking, said = events.get_final_message().content
        assert (thinking.thinking, said.text.strip()) == (thought.strip(), text.strip())
        sampling = served.policy.requests[0].sampling
        assert (sampling.temperature, sampling.top_k) == (0.1, 5)
        with pytest.raises(openai.BadRequestError, match="presence_penalty is not supported"):
            chat(served, presence_penalty=1.5, frequency_penalty=0)


def test_no_seat_is_shown_anothers_thoughts_or_given_its_seeds(served):
    served.policy.will_say("<think>I have the ace</think>I bet<|end|>", *["<|end|>"] * 3)
    later = [*HI, {"role": "assistant", "content": chat(served).choices[0].message.content}, *HI]
    chat(served, later, key=f"{served.key}.rival")
    chat(served, later)
    assert ["ace" in prompt for prompt in served.prompts] == [False, False, True]
    queries = [Query(seat=seat) for seat in "ab"]
    one, other = agents(), agents()
    assert [one.admit(each, [1])[1] for each in queries] == [other.admit(each, [1])[1] for each in queries[::-1]][::-1]


def test_replies_that_look_alike_are_told_apart_by_their_reasoning(served):
    served.policy.will_say("<think>one</think>A<|end|>", "<think>two</think>A<|end|>", *["<|end|>"] * 2)
    for choice in chat(served, n=2).choices:
        chat(served, [*HI, choice.message, *HI])
    assert ["<think>one</think>A" in served.prompts[1], "<think>two</think>A" in served.prompts[2]] == [True, True]


def test_what_agent_frameworks_send_is_taken():
    with serving(agents(), ignore_constraints=True) as served:
        served.policy.will_say(CALL.removesuffix("<|end|>") + CALL.partition("So:")[2])
        call = {"id": None, "type": None, "function": {"name": "add"}}
        messages = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "cut \ud83d"}]
        odd = {"top_p": 0, "stop": "", "tool_choice": "required", "parallel_tool_calls": False}
        response = served.post("/v1/chat/completions", content=json.dumps({"messages": messages, "tools": TOOLS} | odd))
        assert len(response.json()["choices"][0]["message"]["tool_calls"]) == 1
        assert "t:cut \ufffd<|end|>" in served.prompts[0]


def test_a_stream_is_kept_alive_while_its_reply_is_sampled(served, monkeypatch):
    monkeypatch.setattr(server, "_KEEP_ALIVE_SECONDS", 0.01)
    served.policy.will_say("never ends")
    create = served.openai().chat.completions.with_streaming_response.create
    with create(model="m", messages=HI, stream=True) as response:
        lines = response.iter_lines()  # dropping it would close the stream
        assert any(line == ": keep-alive" for line in lines)
        assert served.client.stopwatch.requests == 1
    wait_until(lambda: not served.client.stopwatch.requests)


def test_an_episode_has_run_out_of_room_only_if_it_did_not_recover(served):
    served.policy.will_say("<|end|>")
    with pytest.raises(openai.BadRequestError):
        chat(served, [{"role": "user", "content": "x" * 999}])
    assert served.client.ran_out
    chat(served)
    assert not served.client.ran_out
