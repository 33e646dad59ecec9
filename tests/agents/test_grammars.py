"""What a grammar allows is valid, and the learner scores the same distribution."""

import asyncio
import itertools
import json
import random
from contextlib import closing
from dataclasses import replace

import jsonschema
import numpy as np
import openai
import pytest
import torch

from env_runners.engines.grammar import GrammarState
from env_runners.engines.requests import Completion
from env_runners.episodes.agents.chat_setup import ChatSetups
from env_runners.episodes.agents.grammars import compiler
from env_runners.episodes.agents.grammars.schemas import enforceable
from env_runners.models.token_masks import FORCED
from env_runners.prompts.reply_text import ReplyRenderer
from env_runners.prompts.turn_delimiters import calling
from env_runners.records import Sampling
from learner.core.forward.policy import PLAIN
from learner.core.update import RankBatch
from learner.worker.learner_assignment import rank_batch_of
from rewards.base.errors import InputError
from tests.agents.serving import ASK, CALL, on_a_loop, served
from tests.engines.driving import Rig
from tests.episodes.test_envs import GAP
from tests.episodes.test_tools import TEMPLATE
from tests.folders import save_tiny_model
from tests.runs import lines, rollouts, update

pytestmark = pytest.mark.cluster  # A compiler's process takes seconds to start.

PARAMETERS = {
    "type": "object",
    "properties": {
        "a": {"type": "integer", "minimum": 0, "maximum": 99},
        "b": {"enum": ["x", "y"]},
    },
    "required": ["a", "b"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS, "strict": True}}
    for name in ("add", "drop")
]


def of_schema(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "r", "schema": schema, **more}}


class RandomWalk:
    """An engine that picks any token that the grammar allows, and prefers to close things."""

    def __init__(self, chat):
        self.rng, tokens = np.random.default_rng(0), range(len(chat.tokenizer))
        texts = [chat.tokenizer.decode([token]) for token in tokens]
        self.weights = np.array([40.0 if t in '{"]},' or len(t) > 4 else 1.0 for t in texts])
        self.ends = chat.eos_ids

    async def generate(self, ids, sampling, *rest):
        state, reply = GrammarState(sampling.grammar, ()), []
        while not state.ended and len(reply) < 600:
            bits = np.unpackbits(np.frombuffer(state.mask(), np.uint8), bitorder="little")
            odds = bits[: len(self.weights)] * self.weights
            reply.append(int(self.rng.choice(len(odds), p=odds / odds.sum())))
            state.advance(reply[-1])
        return Completion(reply, [0.0] * len(reply), [0] * len(reply), not state.ended)


def random_schema(rng, depth=2):
    leaves = [
        {"type": "integer", "minimum": -3, "exclusiveMaximum": rng.randrange(200)},
        {"type": "number", "minimum": 0.5, "maximum": 7},
        {"type": "string", "minLength": 2, "maxLength": rng.randrange(2, 9)},
        {"type": "string", "pattern": "^[^a]\\S{1,3}$"},
        {"type": "string", "format": "date"},
        {"type": ["string", "null"]},
        {"type": "string", "enum": ["a", 1, 'q"é']},
        {"minimum": 3, "maximum": 5},
        {"const": {"k": [1]}},
        {"$ref": "#/$defs/flag", "description": "A flag."},
    ]
    if not depth or rng.random() < 0.2:
        return rng.choice(leaves)
    inner = [random_schema(rng, depth - 1) for _ in range(3)]
    return rng.choice(
        [
            {"type": "array", "items": inner[0], "minItems": 1, "maxItems": 2},
            {"type": "array", "prefixItems": inner[:2], "items": False},
            {"anyOf": inner[:2]},
            {
                "type": "object",
                "properties": dict(zip("pqr", inner, strict=True)),
                "required": ["q"],
            },
            {"type": "object", "required": ["z"], "additionalProperties": inner[0]},
        ]
    )


@pytest.mark.parametrize("seed", range(3))
@on_a_loop
async def test_every_reply_that_is_not_cut_off_validates(seed):
    rng, whole = random.Random(seed), 0
    async with served(template="qwen2_5", max_turns=99) as s:
        s.session._engine = RandomWalk(s.engine.chat)
        for _ in range(12):
            schema = random_schema(rng) | {"$defs": {"flag": {"type": "boolean"}}}
            for choice in (await s.ask(response_format=of_schema(schema), n=8)).choices:
                if choice.finish_reason != "length":
                    jsonschema.validate(json.loads(choice.message.content), schema)
                    whole += 1
    assert whole > 80


TEMPLATES = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_2", "gptoss", "gemma4", "glm4moe"]


@pytest.mark.parametrize("template", TEMPLATES)
@on_a_loop
async def test_calls_and_answers_are_valid_in_each_templates_form(template):
    named = {"type": "function", "function": {"name": "drop"}}
    asks = [
        {"tool_choice": "required"},
        {"tool_choice": named},
        {"response_format": of_schema(PARAMETERS)},
    ]
    async with served(template=template) as s:
        s.session._engine, kinds = RandomWalk(s.engine.chat), []
        for options in asks:
            kinds.append(set())
            for choice in (await s.ask(tools=TOOLS, n=128, **options)).choices:
                calls = [call.function for call in choice.message.tool_calls or ()]
                texts = [call.arguments for call in calls] or [choice.message.content]
                if choice.finish_reason != "length":
                    for text in texts:
                        jsonschema.validate(json.loads(text), PARAMETERS)
                    kinds[-1] |= {call.name for call in calls} or {"answer"}
        assert kinds == [{"add", "drop"}, {"drop"}, {"add", "drop", "answer"}]

        # What the template itself writes is allowed too, but for Gemma's own quotes.
        s.session._engine, chat = s.engine, s.engine.chat
        message = calling([("add", {"a": 7, "b": "x"})])
        thinks = {"reasoning_content": "So."} if template not in ("qwen2_5", "llama3_2") else {}
        text, end = ReplyRenderer(chat).render(message | thinks)
        text = text.replace('{a:7,b:<|"|>x<|"|>}', '{"a":7,"b":"x"}')
        for choice in ("required", "auto"):
            s.engine.replies = [text + s.decode([end])]
            own = (await s.ask(tools=TOOLS, tool_choice=choice)).choices[0].message
            assert own.tool_calls[0].function.arguments == '{"a": 7, "b": "x"}'
            assert getattr(own, "reasoning_content", None) == thinks.get("reasoning_content")


@on_a_loop
async def test_strict_tools_leave_text_free_and_constrain_a_call_once_it_is_begun():
    async with served("No <call> needed.<|im_end|>", CALL + "<|im_end|>") as s:
        assert (await s.ask(tools=TOOLS)).choices[0].message.content == "No <call> needed."
        with pytest.raises(openai.InternalServerError):
            await s.client.with_options(max_retries=0).chat.completions.create(
                model="m", messages=ASK, tools=TOOLS
            )
        assert "which the grammar excludes" in str(s.session.fault.exception())


@on_a_loop
async def test_each_api_asks_for_the_same_grammar_which_is_compiled_once():
    form = {"type": "json_schema", "schema": PARAMETERS}
    async with served(*['{"a": 1, "b": "x"}<|im_end|>'] * 4) as s:
        await s.ask(response_format=of_schema(PARAMETERS))
        await s.client.responses.create(
            model="m", input="Hi", text={"format": form | {"name": "r"}}
        )
        await s.claude.messages.create(
            model="m", messages=ASK, max_tokens=99, output_config={"format": form}
        )
        await s.ask(response_format={"type": "json_object"})
        *same, other = (one.sampling.grammar for one in s.engine.asked)
        assert same[0] is same[1] is same[2] is not other


@on_a_loop
async def test_a_schema_that_cannot_be_compiled_gets_a_400_and_costs_no_turn(monkeypatch):
    slow = {
        "properties": {f"k{n}": {"pattern": f"^(a|b)*a(a|b){{{n}}}.{{0,99}}$"} for n in range(400)}
    }
    refused = [
        ({"type": "text"}, "isn't a JSON schema, at type"),
        ({"items": {"multipleOf": 3}}, "multipleOf, at #/items, can't be enforced"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "minimum greater than maximum"),
        ({"$ref": "#/nothing"}, "Cannot find"),
        ({"$ref": "other.json"}, r"\$ref, at #"),
        ({"enum": ["x" * 2_000_000]}, "over 1 MiB"),
    ]
    async with served("7<|im_end|>", max_turns=1) as s:
        for (schema, said), stream in itertools.product(refused, (False, True)):
            with pytest.raises(openai.BadRequestError, match=said) as raised:
                await s.ask(response_format=of_schema(schema), stream=stream)
            assert raised.value.code == "invalid_schema"
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "TIMEOUT_S", 0.05)
            with pytest.raises(openai.BadRequestError, match=r"took over 0\.05 s"):
                await s.ask(response_format=of_schema(slow))
        loose = of_schema({"type": "integer", "multipleOf": 3}, strict=False)
        assert (await s.ask(response_format=loose)).choices[0].message.content == "7"


@pytest.mark.parametrize(
    "schema",
    [
        {"pattern": "^(?!a)."},
        {"pattern": "a", "maxLength": 3},
        {"oneOf": [{"type": "integer"}, {"type": "number"}]},
        {"anyOf": [{"type": "integer"}], "minimum": 3},
        {"properties": {"a": {"uniqueItems": True}}},
    ],
)
def test_what_xgrammar_would_pass_over_is_refused_unless_the_schema_is_not_strict(schema):
    with pytest.raises(InputError, match="can't be enforced"):
        enforceable(schema, strict=True)
    loose = enforceable(schema, strict=False)
    assert enforceable(loose, strict=True) == loose


def test_a_grammar_goes_on_after_a_pause_beside_requests_without_one(engine_name, model_folder):
    rig = Rig(engine_name, model_folder)
    rig.send()
    tag = {"type": "structural_tag", "format": {"type": "regex", "pattern": "x[a-f]{30}"}}

    async def run():
        with closing(ChatSetups(rig.chat)) as setups:
            grammar = await setups.compiler.compile(json.dumps(tag))
        live = Completion()
        own = rig.engine.generate([5, 6], Sampling(40, grammar=grammar), 0, into=live)
        both = asyncio.gather(own, rig.engine.generate([5, 6], Sampling(40), 1))
        while len(live.ids) < 9:
            await asyncio.sleep(0)
        rig.send()
        return await both

    constrained, free = asyncio.run(run())
    rig.engine.close()
    assert jsonschema.Draft202012Validator({"pattern": "^x[a-f]{30}$"}).is_valid(
        rig.chat.decode(constrained.ids)
    )
    assert ({*constrained.versions}, constrained.cut, free.masks) == ({1, 2}, False, [])
    assert (constrained.masks[0], constrained.logprobs[0]) == (FORCED, 0)
    assert len(constrained.masks) == len(constrained.ids) and None not in constrained.masks
    assert len({*map(id, constrained.masks)}) == len({*constrained.masks}) < 6


AGENTS = """
import json, urllib.request

def create(base_url, api_key, messages, schema=None):
    form = schema and {"type": "json_schema", "json_schema": {"name": "r", "schema": schema}}
    body = json.dumps({"messages": messages, "response_format": form}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"x-api-key": api_key})
    return json.load(urllib.request.urlopen(request))["choices"][0]

def typed(base_url, api_key):
    asked = [{"role": "user", "content": "Hi"}]
    asked += [create(base_url, api_key, asked)["message"], *asked]
    fields = {"n": {"enum": [*range(20)]}, "s": {"maxLength": 3}}
    schema = {"properties": fields, "required": ["n", "s"]}
    own = create(base_url, api_key, asked, schema)
    return -1 if own["finish_reason"] == "length" else json.loads(own["message"]["content"])["n"]

REWARDS = {1: 0.0, 12: 1.0, 13: 3.0, 2: -2.0}

def toy(base_url, api_key):
    own = create(base_url, api_key, [{"role": "user", "content": "Hi"}], {"enum": [*REWARDS]})
    return REWARDS[json.loads(own["message"]["content"])]
"""


@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ({"beta": 0.1, "temperature": 0.7}, 1e-4),
        ({"top_p": 0.9, "top_k": 5, "share_prefixes": False}, 1e-4),
        ({"precision": "bf16", "teacher_hint": "answer", "entropy_coef": 0.01}, 0.1),
    ],
    ids=["reference", "filters", "bf16 and a teacher"],
)
def test_sampler_and_learner_agree_under_a_grammar_and_forced_tokens_are_not_trained(
    build, agent, engine_name, tmp_path, keys, limit
):
    keys = keys | {"model_id": save_tiny_model(tmp_path / "model", template=TEMPLATE)}
    keys = keys | {
        "engine": engine_name,
        "max_completion_length": 90,
        "output_dir": tmp_path / "run",
    }
    algorithm = build(**agent("typed"), **keys)
    samples, receive = [], algorithm.learner_group.receive
    algorithm.learner_group.receive = lambda own: (
        samples.extend(rank_batch_of(*own).minibatches[0]) or receive(own)
    )
    result = algorithm.train()
    assert result[GAP] < limit and 0 < result["grad_norm"] < 1e3
    assert result["episodes/failed"] == 0 < result["reward"]
    assert abs(result.get("kl", 0)) < 1e-6 and abs(result.get("teacher_kl", 0)) < 1
    trained = sum(len(sample.trained) for sample in samples)
    sampled = sum(
        one["length"] for group in rollouts(tmp_path / "run")[0] for one in group["completions"]
    )
    assert len(samples) == 8 and trained < sampled
    assert sum(sample.weights.sum() for sample in samples) == pytest.approx(1)
    assert lines(tmp_path / "run" / "metrics.jsonl")[-1]["entropy"] > 0


def test_on_a_toy_vocabulary_the_expected_gradient_is_the_exact_one(build, agent, tmp_path):
    """Each possible reply is trained once, with its probability times its reward as advantage."""
    folder = save_tiny_model(tmp_path / "model", template=TEMPLATE, vocab_size=261)
    keys = {
        "model_id": folder,
        "num_generations": 96,
        "prompts_per_iteration": 1,
        "grad_clip": None,
    }
    algorithm = build(**agent("toy"), **keys, lr=0, beta=1e-30, max_completion_length=4)
    samples, group = [], algorithm.learner_group
    receive = group.receive
    group.receive = lambda own: samples.extend(rank_batch_of(*own).minibatches[0]) or receive(own)
    algorithm.train()
    distinct = {sample.ids.tobytes(): sample for sample in samples}.values()
    assert len(distinct) == 8  # four numbers, and two tokens to end each with
    policy = algorithm.get_module().policy
    model, tokenizer = policy.model, algorithm.env_runner.engine.spec.chat.tokenizer
    start = min(sample.trained[0] for sample in distinct)
    replies = [tuple(sample.ids[start:].tolist()) for sample in distinct]

    def probability(sample, reply):
        """By the replies alone, and with no mask of xgrammar's."""
        logits = model(torch.tensor(sample.ids)[None]).logits[0, start - 1 :]
        total = 1.0
        for n, token in enumerate(reply):
            allowed = sorted({other[n] for other in replies if other[:n] == reply[:n]})
            total = total * logits[n, allowed].softmax(0)[allowed.index(token)]
        return total

    fast = policy.path
    policy.use(PLAIN)
    odds = [probability(*pair) for pair in zip(distinct, replies, strict=True)]
    assert float(sum(odds).detach()) == pytest.approx(1)
    assert {tokenizer.decode(reply[:-1]) for reply in replies} == {"1", "12", "13", "2"}
    expected_reward = sum(p * sample.reward for p, sample in zip(odds, distinct, strict=True))
    exact = torch.autograd.grad(-expected_reward, [*model.parameters()])
    policy.use(fast)

    weighed = [
        replace(
            one,
            advantages=np.full(len(one.trained), float(p.detach()) * one.reward),
            weights=1 + 0 * one.weights,
        )
        for one, p in zip(distinct, odds, strict=True)
    ]
    found = []
    hook = group._learner.optimizer.register_step_pre_hook(
        lambda *_: found.extend(parameter.grad.clone() for parameter in model.parameters())
    )
    update(group, [RankBatch([weighed], [0.0])])
    hook.remove()
    torch.testing.assert_close(found, list(exact), rtol=1e-4, atol=1e-6)
