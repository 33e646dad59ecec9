"""The stock client against the real endpoint. Replies are dictated, to choose their text."""

import asyncio
import json

import httpx
import openai
import pytest

from env_runners.records import Sampling
from tests.agents.serving import ASK, CALL, TOOLS, on_a_loop, served


@pytest.mark.parametrize("stream", [False, True])
@on_a_loop
async def test_a_reply_has_its_thought_content_and_calls_apart_and_is_continued_by_its_ids(stream):
    async with served(f"<think>\nab</think>\n\nSo ab.\n{CALL}<|im_end|>") as s:
        if stream:
            options = {"model": "m", "messages": ASK, "stream_options": {"include_usage": True}}
            async with s.client.chat.completions.stream(tools=TOOLS, **options) as events:
                reply = await events.get_final_completion()
        else:
            reply = await s.ask(tools=TOOLS)
        message, (call,) = reply.choices[0].message, reply.choices[0].message.tool_calls
        assert (message.reasoning_content, message.content) == ("ab", "So ab.")
        assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1})
        assert reply.choices[0].finish_reason == "tool_calls"
        (first,) = s.session.history.paths()
        usage = reply.usage.completion_tokens, reply.usage.total_tokens
        assert usage == (len(first.sampled), len(first.ids))

        # As a framework sends it back: no thought, another id, and its own way to write JSON.
        function = {"name": "add", "arguments": '{ "a" : 1 }'}
        back = {"role": "assistant", "content": [{"type": "text", "text": "So ab. "}]}
        back["tool_calls"] = [{"id": "x", "type": "function", "function": function}]
        result = {"role": "tool", "tool_call_id": "x", "content": "2"}
        await s.ask(messages=[*ASK, back, result], tools=TOOLS)
        ids = s.engine.asked[1].ids
        assert ids[: len(first.ids)] == first.ids.tolist()
        assert s.decode(ids[len(first.ids) :]) == (
            "\n<|im_start|>user\n<tool_response>\n2\n</tool_response><|im_end|>\n"
            "<|im_start|>assistant\n"
        )
        assert len(s.session.history.paths()) == 1


@on_a_loop
async def test_what_a_client_may_ask_of_a_reply_is_honoured():
    two = f"{CALL}{CALL}<|im_end|>"
    replies = ["Go.\nObservation: x", "a" * 300, "a" * 300, two, two, CALL[:30] + "<|im_end|>"]
    async with served(*replies, system_prompt="Be brief.") as s:

        async def first(**options):
            return (await s.ask(**options)).choices[0]

        stopped = await first(stop="\nObservation", temperature=0, user="u", verbosity="low")
        assert (stopped.message.content, stopped.finish_reason) == ("Go.", "stop")
        assert s.engine.asked[0].sampling == Sampling(200, 0.7, stop=("\nObservation",))
        assert s.decode(s.engine.asked[0].ids).startswith("<|im_start|>system\nBe brief.")
        assert [*s.session.notes] == ["temperature"]
        short, long = await first(max_tokens=5), await first(max_completion_tokens=9000)
        assert (short.message.content, short.finish_reason) == ("aaaaa", "length")
        assert len(long.message.content) == 200
        assert len((await first(tools=TOOLS, parallel_tool_calls=False)).message.tool_calls) == 1
        unread = (await first(tools=TOOLS, tool_choice="none")).message
        assert (unread.content, unread.tool_calls) == (CALL + CALL, None)
        assert (await first(tools=TOOLS)).message.content == CALL[:30]

        several = await s.ask(n=3, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        assert [choice.index for choice in several.choices] == [0, 1, 2]
        assert s.decode(s.engine.asked[-1].ids).endswith("</think>\n\n")
        assert len({one.seed for one in s.engine.asked}) == len(s.session.history.paths()) == 9
        assert [model.id async for model in s.client.models.list()] == ["policy"]


@on_a_loop
async def test_a_last_assistant_message_is_a_prefill_only_if_the_run_says_so():
    begun = [*ASK, {"role": "assistant", "content": "It is"}]
    async with served(template="qwen2_5") as s:
        await s.ask(messages=begun)
        assert s.decode(s.engine.asked[0].ids).endswith("It is<|im_end|>\n<|im_start|>assistant\n")
    async with served(" ab.<|im_end|>", template="qwen2_5", continue_final_message=True) as s:
        assert (await s.ask(messages=begun)).choices[0].message.content == " ab."
        assert s.decode(s.engine.asked[0].ids).endswith("assistant\nIt is")
        await s.ask(messages=[*ASK, {"role": "assistant", "content": "It is ab."}, *ASK])
        assert len(s.session.history.paths()) == 1


def picture(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return [*ASK, {"role": "assistant", "tool_calls": [call]}]


@on_a_loop
async def test_what_cannot_be_honoured_is_a_400_that_names_it_and_costs_no_turn():
    audio = [{"role": "user", "content": [{"type": "input_audio"}]}]
    refused = [
        ({"logit_bias": {"1": 5}}, "logit_bias isn't supported"),
        ({"web_search_options": {}}, "web_search_options isn't supported"),
        ({"top_logprobs": 21}, "top_logprobs: Input should be less"),
        ({"extra_body": {"guided_regex": "a"}}, "guided_regex isn't supported"),
        ({"n": 0}, "n: Input should be greater"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"role": "robot"}]}, "messages.0.role: Input should be 'system'"),
        ({"messages": audio}, "messages.0.content.0: Input tag 'input_audio'"),
        ({"messages": picture("file:///tmp/a.png")}, "images aren't fetched"),
        ({"messages": picture("data:image/png;base64,AAAA")}, "can't be decoded"),
        ({"messages": called("{")}, "arguments aren't JSON"),
        ({"messages": called('{"a": 1e999}')}, "arguments aren't JSON"),
        ({"tools": [{"type": "custom"}]}, "isn't a function's schema"),
        ({"tool_choice": "required"}, "a tool that isn't in tools"),
        ({"extra_body": {"chat_template_kwargs": {"tokenize": True}}}, "template refused"),
    ]
    async with served(max_turns=1) as s:
        for options, message in refused:
            with pytest.raises(openai.BadRequestError, match=message) as raised:
                await s.ask(**options)
            assert raised.value.type == "invalid_request_error"
        assert "logit_bias isn't supported" in s.session.notes["logit_bias"]
        for size in (4100, 10**7):
            with pytest.raises(openai.BadRequestError) as raised:
                await s.ask(messages=[{"role": "user", "content": "x" * size}])
            assert (raised.value.code, s.session.limit) == ("context_length_exceeded", "context")
        with pytest.raises(openai.AuthenticationError):
            await s.client.with_options(api_key="another").models.list()
        with pytest.raises(openai.NotFoundError, match="POST to /v1/chat/completions"):
            await s.client.embeddings.create(model="m", input="Hi")
        async with httpx.AsyncClient(headers=s.client.auth_headers, trust_env=False) as plain:
            for body in (b"", b"[]", b"\xff", b"[" * 5000, rb'{"model": "\ud800"}'):
                reply = await plain.post(f"{s.client.base_url}chat/completions", content=body)
                assert (reply.status_code, [*reply.json()]) == (400, ["error"])

        await s.ask()
        assert s.session.limit is None
        with pytest.raises(openai.BadRequestError, match=r"max_turns \(1\)"):
            await s.ask()
        assert s.session.limit == "turn_limit" and not s.session.fault.done()


@on_a_loop
async def test_tools_are_refused_if_the_template_would_leave_them_out():
    async with served(template="gemma3") as s:
        with pytest.raises(openai.BadRequestError, match="doesn't describe tools"):
            await s.ask(tools=TOOLS)


@on_a_loop
async def test_a_retry_gets_the_first_reply_and_asking_again_gets_another():
    async with served(*(f"{n}<|im_end|>" for n in range(9))) as s:

        async def content(**options):
            return (await s.ask(**options)).choices[0].message.content

        async def given_up(**options):
            s.engine.gate.clear()
            waiting = asyncio.create_task(content(**options))
            while not s.session.busy:
                await asyncio.sleep(0.01)
            waiting.cancel()
            while s.session.busy:
                await asyncio.sleep(0.01)
            s.engine.gate.set()

        s.engine.gate.clear()
        asyncio.get_running_loop().call_later(0.6, s.engine.gate.set)
        assert await content(timeout=0.5) == "0"  # by the client's own retry
        # The reply was written, and lost on its way.
        assert await content(extra_headers={"x-stainless-retry-count": "1"}) == "0"
        assert await content() == "1"
        await given_up()
        assert await content() == "2"  # by the agent's own loop
        await given_up(max_tokens=50)
        assert sorted(await asyncio.gather(content(), content())) == ["4", "5"]
        trained = [s.decode(path.ids[path.sampled[0]]) for path in s.session.history.paths()]
        assert trained == ["0", "1", "2", "4", "5"]
