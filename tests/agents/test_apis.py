"""Responses and Messages are the same session as chat completions, and all three stream."""

import asyncio
import base64
import io
import random

import anthropic
import openai
import pytest
import torch

from env_runners.episodes.agents.chat_setup import ChatSetups
from env_runners.episodes.agents.replies import SampledReply, read_reply
from env_runners.episodes.agents.streaming import DeltaTracker, settled
from rewards.reasoning import without_markers
from tests.agents.serving import ASK, CALL, PARAMETERS, TOOLS, on_a_loop, served
from tests.engines.driving import Rig
from tests.episodes.test_tool_calls import FORMS, SCHEMAS
from tests.vision.models import noise

FUNCTIONS = [{"type": "function", "strict": False, **tool["function"]} for tool in TOOLS]
CUSTOM = [{"name": tool["name"], "input_schema": PARAMETERS} for tool in FUNCTIONS]
FIRST = f"<think>\nab</think>\n\nSo ab.\n{CALL}{CALL}<|im_end|>"


async def by_chat(s, stream):
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    for more in (None, [], [{"role": "user", "content": "More"}]):
        options = {"model": "m", "messages": messages + (more or []), "tools": TOOLS}
        if stream:
            async with s.client.chat.completions.stream(**options) as events:
                reply = await events.get_final_completion()
        else:
            reply = await s.client.chat.completions.create(**options)
        own = reply.choices[0].message
        calls = own.tool_calls or []
        yield getattr(own, "reasoning_content", ""), own.content, [c.function.name for c in calls]
        results = [{"role": "tool", "tool_call_id": c.id, "content": "2"} for c in calls]
        messages = [*options["messages"], own.model_dump(), *results]


async def by_responses(s, stream, link="items"):
    history, new, previous = [], ASK, openai.omit
    for more in ([], [], [{"role": "user", "content": [{"type": "input_text", "text": "More"}]}]):
        options = {"model": "m", "tools": FUNCTIONS, "instructions": "Be brief."}
        options |= {"input": history + new + more, "previous_response_id": previous}
        if stream:
            async with s.client.responses.stream(**options) as events:
                numbers = [event.sequence_number async for event in events]
                assert numbers == [*range(len(numbers))]
                reply = await events.get_final_response()
        else:
            reply = await s.client.responses.create(**options)
        thoughts = [one.content[0].text for one in reply.output if one.type == "reasoning"]
        calls = [one for one in reply.output if one.type == "function_call"]
        yield "".join(thoughts), reply.output_text, [call.name for call in calls]
        new = [{"type": "function_call_output", "call_id": c.call_id, "output": "2"} for c in calls]
        if link == "id":
            previous = reply.id
        else:
            items = [
                {"id": one.id} if link == "references" else one.to_dict() for one in reply.output
            ]
            history = options["input"] + items


async def by_messages(s, stream):
    messages = ASK
    for more in ([], [], [{"role": "user", "content": [{"type": "text", "text": "More"}]}]):
        options = {"model": "m", "max_tokens": 999, "tools": CUSTOM, "system": "Be brief."}
        options["messages"] = messages + more
        if stream:
            async with s.claude.messages.stream(**options) as events:
                reply = await events.get_final_message()
        else:
            reply = await s.claude.messages.create(**options)
        texts = (
            "".join(getattr(block, kind) for block in reply.content if block.type == kind)
            for kind in ("thinking", "text")
        )
        calls = [block for block in reply.content if block.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        assert all(call.input == {"a": 1} for call in calls)
        yield *texts, [call.name for call in calls]
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "2"} for c in calls]
        messages = [*options["messages"], {"role": "assistant", "content": reply.content}]
        messages += [{"role": "user", "content": results}] * bool(results)


WAYS = {
    "chat": by_chat,
    "responses": by_responses,
    "responses by id": lambda *given: by_responses(*given, link="id"),
    "responses by references": lambda *given: by_responses(*given, link="references"),
    "messages": by_messages,
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("way", WAYS)
@on_a_loop
async def test_one_conversation_gives_the_same_ids_and_seeds_through_every_api(way, stream):
    async def run(way, stream):
        async with served(FIRST, "It is ab.<|im_end|>", "Yes.<|im_end|>") as s:
            if stream:  # so that it comes in many pieces
                s.engine.after_token = lambda _: asyncio.sleep(0.001)
            seen = [one async for one in WAYS[way](s, stream)]
            (path,) = s.session.history.paths()
            return seen, path.ids.tolist(), [one.seed for one in s.engine.asked]

    seen, *sampled = await run(way, stream)
    assert seen == [("ab", "So ab.", ["add"] * 2), ("", "It is ab.", []), ("", "Yes.", [])]
    assert sampled == [*await run("chat", False)][1:]


@on_a_loop
async def test_an_image_gives_the_same_ids_through_every_api(vlm_folder):
    rig, file = Rig("transformers", vlm_folder("idefics3")), io.BytesIO()
    rig.send()
    noise(0).save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url, source = (
        f"data:image/png;base64,{data}",
        {"type": "base64", "media_type": "image/png", "data": data},
    )

    def asked(image, kind="text"):
        return [{"role": "user", "content": [image, {"type": kind, "text": "What?"}]}]

    calls = [
        lambda s: s.ask(
            messages=asked({"type": "image_url", "image_url": {"url": url}}), max_tokens=5
        ),
        lambda s: s.client.responses.create(
            model="m",
            input=asked({"type": "input_image", "image_url": url}, "input_text"),
            max_output_tokens=5,
        ),
        lambda s: s.claude.messages.create(
            model="m", messages=asked({"type": "image", "source": source}), max_tokens=5
        ),
    ]
    paths = []
    for call in calls:
        async with served(engine=rig.engine, setups=ChatSetups(rig.chat)) as s:
            await call(s)
            paths += s.session.history.paths()
    assert len({(path.ids.tobytes(), path.visual.pictures[0].key) for path in paths}) == 1
    assert len(paths) == 3


@on_a_loop
async def test_counting_tokens_gives_the_prompts_length_and_costs_no_turn():
    async with served(max_turns=1) as s:
        counts = [
            await s.client.responses.input_tokens.count(model="m", input="Hi", tools=FUNCTIONS),
            await s.claude.messages.count_tokens(model="m", messages=ASK, tools=CUSTOM),
            (await s.client.responses.create(model="m", input="Hi", tools=FUNCTIONS)).usage,
        ]
        assert {one.input_tokens for one in counts} == {len(s.engine.asked[0].ids)}


@on_a_loop
async def test_each_api_says_in_its_own_way_how_a_reply_ended():
    async with served(
        "a" * 9, "a" * 9, "Go.\nStop", " ab.<|im_end|>", "<|im_end|>", "<|im_end|>"
    ) as s:
        cut = await s.client.responses.create(model="m", input="Hi", max_output_tokens=3)
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (cut.output_text, cut.usage.output_tokens) == ("aaa", 3)

        async def create(**options):
            reply = await s.claude.messages.create(
                **{"model": "m", "messages": ASK, "max_tokens": 99} | options
            )
            return reply.content[0].text, reply.stop_reason, reply.stop_sequence

        assert await create(max_tokens=3) == ("aaa", "max_tokens", None)
        assert await create(stop_sequences=["x", "\nStop"]) == ("Go.", "stop_sequence", "\nStop")
        begun = [*ASK, {"role": "assistant", "content": "It is"}]
        assert await create(messages=begun) == (" ab.", "end_turn", None)
        assert s.decode(s.engine.asked[-1].ids).endswith("assistant\nIt is")
        assert await create(thinking={"type": "disabled"}) == ("", "end_turn", None)
        assert s.decode(s.engine.asked[-1].ids).endswith("</think>\n\n")
        assert (await s.client.responses.create(model="m", input="Hi")).output[0].content[
            0
        ].text == ""


@on_a_loop
async def test_each_api_refuses_in_its_own_form():
    file = [{"role": "user", "content": [{"type": "input_file", "file_id": "1"}]}]
    document = [{"role": "user", "content": [{"type": "document"}]}]
    async with served() as s:
        for options, said in [
            ({"tools": [{"type": "web_search"}]}, "'web_search' isn't supported in training"),
            ({"previous_response_id": "resp_0"}, "no response or item 'resp_0'"),
            ({"background": True}, "background isn't supported"),
            ({"input": file}, "input_file"),
            ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
            ({"input": [7]}, "input"),
            ({"input": []}, "at least 1"),
            ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ]:
            with pytest.raises(openai.BadRequestError, match=said) as raised:
                await s.client.responses.create(**{"model": "m", "input": "Hi"} | options)
            assert raised.value.type == "invalid_request_error"
        search = {"type": "web_search_20250305", "name": "web_search"}
        for options, said in [
            ({"tools": [search]}, "'web_search_20250305' isn't supported in training"),
            ({"messages": document}, "document"),
            ({"messages": [{"role": "user", "content": "x" * 5000}]}, "prompt is too long"),
            ({"messages": [{"role": "assistant", "content": "x"}]}, "before any other message"),
            ({"tool_choice": {"type": "any"}}, "a tool that isn't in tools"),
            ({"container": "1"}, "container isn't supported"),
        ]:
            with pytest.raises(anthropic.BadRequestError, match=said) as raised:
                await s.claude.messages.create(
                    **{"model": "m", "messages": ASK, "max_tokens": 9} | options
                )
            assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
                "error",
                "invalid_request_error",
            )
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            await s.claude.with_options(api_key="another").models.list()
        assert [model.id async for model in s.claude.models.list()] == ["policy"]
        assert s.session.calls == 0 and not s.session.fault.done()


async def texts(s, api):
    if api == "chat":
        async with await s.ask(stream=True) as chunks:
            async for chunk in chunks:
                yield chunk.choices[0].delta.content or ""
    elif api == "responses":
        async with await s.client.responses.create(model="m", input="Hi", stream=True) as events:
            async for event in events:
                yield event.delta if event.type == "response.output_text.delta" else ""
    else:
        async with s.claude.messages.stream(model="m", messages=ASK, max_tokens=99) as events:
            async for text in events.text_stream:
                yield text


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@on_a_loop
async def test_tokens_come_as_they_are_sampled_and_a_reply_that_is_left_early_is_trained(api):
    async with served("Hello" * 9 + "<|im_end|>") as s:
        received = ""

        async def wait_for_the_agent(completion):
            while len(received) < len(completion.ids) and not completion.abandoned:
                await asyncio.sleep(0.002)

        s.engine.after_token = wait_for_the_agent
        async for text in (stream := texts(s, api)):
            if (received := received + text) == "Hello":
                break
        await stream.aclose()
        await s.session.finish()
        (path,) = s.session.history.paths()
        assert s.decode(path.ids[path.sampled]) in ("HelloH", "HelloHe")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(3))
def test_the_pieces_of_a_stream_add_up_to_the_whole_reply(form, seed):
    rng, (write, parser) = random.Random(seed), FORMS[form]
    words = ["a", " ", "\n", "x < y", "[1]", "{", "é", "to", "END?", "<b>"]

    def prose():
        return "".join(rng.choices(words, k=rng.randrange(6)))

    for _ in range(40):
        thought, header, call = f"<think>{prose()}</think>\n", "", write({"cmd": prose()})
        if form == "gpt-oss":
            thought = f"<|channel|>analysis<|message|>{prose()}<|end|><|start|>assistant"
            header = "<|channel|>final<|message|>"
        before = "" if form in ("bare json", "gpt-oss") else prose()
        bodies = [header + prose(), before + call, header + prose() + "END!" + prose()]
        text = thought * rng.randrange(2) + rng.choice(bodies)
        tracker, deltas = DeltaTracker(0), []
        ends = [end for end in range(len(text)) if not in_a_token(text, end)]
        for end in sorted(rng.sample(ends, min(len(ends), 30))):
            deltas += tracker.advance(*settled(text[:end], ("END!",), parser), [])
        whole = read_reply(text, ("END!",), parser, SCHEMAS, 0)
        parts = without_markers(whole.thought), whole.content, whole.tool_calls
        deltas += tracker.finish(SampledReply(*parts, False, None, 0, 0, []))
        sent = [
            "".join(d.text for d in deltas if d.kind == kind) for kind in ("thought", "content")
        ]
        assert [sent[0], sent[1].lstrip()] == [parts[0], parts[1].lstrip()], text
        assert [delta.call for delta in deltas if delta.call] == whole.tool_calls


def in_a_token(text, end):
    """gpt-oss's markers are single tokens."""
    return text.rfind("<|", 0, end) > text.rfind("|>", 0, end) and "<|channel|>" in text


@pytest.mark.parametrize("stream", [False, True])
@on_a_loop
async def test_logprobs_are_those_that_the_tokens_were_sampled_with(
    engine_name, model_folder, stream
):
    rig = Rig(engine_name, model_folder)
    rig.send()
    async with served(engine=rig.engine, setups=ChatSetups(rig.chat)) as s:
        reply = await s.ask(logprobs=True, top_logprobs=3, max_tokens=30, stream=stream)
        choices = [chunk.choices[0] async for chunk in reply] if stream else reply.choices
        tokens = [token for one in choices if one.logprobs for token in one.logprobs.content]
        options = {"include": ["message.output_text.logprobs"], "max_output_tokens": 30}
        response = await s.client.responses.create(model="m", input="Hi", **options)
        for given, path in zip(
            (tokens, response.output[0].content[0].logprobs), s.session.history.paths(), strict=True
        ):
            assert len(given) >= len(path.logprobs) - 1 > 0
            assert [one.logprob for one in given] == pytest.approx(path.logprobs[: len(given)])
            assert [one.token for one in given] == [
                s.decode([t]) for t in path.ids[path.sampled][: len(given)]
            ]
        first = s.session.history.exchanges[0].prompt.ids

        own = (rig.model(torch.tensor([first])).logits[0, -1] / 0.7).log_softmax(-1).topk(3).values
        assert [one.logprob for one in tokens[0].top_logprobs] == pytest.approx(
            own.tolist(), abs=1e-3
        )
    rig.engine.close()
