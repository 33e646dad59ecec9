"""What a function is given: the format, copies of its own, and what verl gives."""

import json
import logging
import re
from dataclasses import replace

import pytest
import torch

from learner.plan.user_functions import UserFunction
from rewards.base.errors import InputError
from rewards.records import ScoredCompletion
from tests.rewards.groups import group, scoring

CALLING = [
    {"role": "assistant", "content": "", "tool_calls": [{}, {}]},
    {"role": "tool", "content": "4"},
    {"role": "tool", "content": "4"},
    {"role": "assistant", "content": "4"},
]


def episodes(**columns):
    """One that calls a tool twice and is right, and one that is wrong at once."""
    request = group("5", answer="4", **columns)
    return replace(
        request, completions=[ScoredCompletion("4", CALLING, [[1], [2]]), *request.completions]
    )


def tools_in(messages):
    return sum(message["role"] == "tool" for message in messages)


def by_isinstance(completions):
    return [tools_in(c) if isinstance(c, list) else 0 for c in completions]


def by_type(completions):
    return [tools_in(c) if type(c) is list else 0 for c in completions]


def unless_a_string(**kwargs):
    return [0 if isinstance(c, str) else tools_in(c) for c in kwargs["completions"]]


def by_pattern(completions):
    def score(completion):
        match completion:
            case [*_, {"content": "4"}]:
                return 2
        return 0

    return [*map(score, completions)]


def in_part(completions, answer):
    def score(c):
        text = c if isinstance(c, str) else c[-1].get("content")
        return (text == answer[0]) + (tools_in(c) / 2 if isinstance(c, list) else 0)

    return [*map(score, completions)]


def on_some_rows(completions, counts):
    return by_isinstance(completions) if counts[0] else [None] * len(completions)


def test_a_function_that_reads_messages_only_if_it_has_a_list_gets_them():
    functions = by_isinstance, by_type, unless_a_string, by_pattern, in_part, on_some_rows
    with scoring(*functions) as scorer:
        scorer.score(group("", "", answer="4", counts=False))
        for _ in range(2):
            scores = scorer.score(episodes(counts=True))
            assert scores.by_function == {function.__name__: [2, 0] for function in functions}
            assert not scores.notes


def test_a_function_whose_score_hangs_on_the_type_alone_is_asked_for_its_format():
    def turns(completions):
        return [len(c) if isinstance(c, list) else 0 for c in completions]

    with scoring(turns) as scorer, pytest.raises(InputError, match=r"turns, .*format: messages"):
        scorer.score(episodes())
    with scoring({"fn": turns, "format": "messages"}) as scorer:
        assert scorer.score(episodes()).totals == [4, 1]


def test_functions_for_strings_may_test_types_too():
    def guarded(completions):
        return [float(c == "4") if isinstance(c, str) else 0 for c in completions]

    def exact(completions):
        return [float(c == "4") if type(c) is str else 0 for c in completions]

    def joining(completions):
        return [float((" ".join(c) if isinstance(c, list) else c) == "4") for c in completions]

    def refusing(completions):
        return [0 if isinstance(c, list) else float("4" in c) for c in completions]

    def asking_a_model(completions, answer):
        golds = answer[0] if isinstance(answer[0], list) else [answer[0]]
        asked = [{"role": "user", "content": f"{c}"} for c in completions]
        return [float(message["content"] in golds) for message in asked]

    def handing_on(completions, log_extra):
        logging.getLogger("quiet").debug("%s", json.dumps(completions, indent=1))
        log_extra("seen", completions)
        return [float(bool(re.match("4", c))) for c in completions]

    def either_completion(prompts, completions):
        texts = [c[-1]["content"] if isinstance(c, list) else c for c in completions]
        return [float("2+2" in p and text == "4") for p, text in zip(prompts, texts, strict=True)]

    functions = guarded, exact, joining, refusing, asking_a_model, handing_on, either_completion
    with scoring(*functions) as scorer:
        assert scorer.score(group("5", "6", answer="4")).totals == [0, 0]
        for _ in range(2):
            scores = scorer.score(episodes())
            assert scores.by_function == {function.__name__: [1, 0] for function in functions}
            assert not scores.notes


def test_each_completion_and_each_call_gets_its_own_copy():
    def popping(numbers):
        return [own.pop() == 2 for own in numbers]

    def nested(completions, puzzle):
        popped = [own["numbers"].pop() == 2 for own in puzzle]
        return [completions[0][0]["content"] and one for one in popped]  # It is called again.

    def appending(prompts, completions, prompt_messages, completion_messages):
        for chat in (*prompts, *completions, *prompt_messages, *completion_messages):
            chat.append({})
        pairs = zip(prompts, completions, strict=True)
        return [(len(prompt), len(completion)) == (3, 2) for prompt, completion in pairs]

    def verl(solution_str, ground_truth, extra_info, left):
        return ground_truth.pop() == extra_info["numbers"].pop() == left.pop() == 2

    entries = [popping, nested, {"fn": appending, "format": "messages"}]
    entries.append({"fn": verl, "format": "verl", "args": {"left": [7, 2]}})
    columns = {name: [7, 7, 7, 2] for name in ("numbers", "answer")}
    request = group(*"abcd", puzzle={"numbers": [7, 2]}, **columns)
    with scoring(*entries) as scorer:
        assert [scorer.score(request).totals for _ in range(2)] == [[4] * 4] * 2


def test_a_loss_or_an_advantage_function_gets_its_own_copy():
    def scaling(logprobs, advantages, rows):
        return logprobs * advantages.mul_(2) * rows[0]["numbers"].pop()

    function = UserFunction("loss_type", scaling, ["logprobs", "advantages", "rows"], [])
    logprobs, advantages = torch.ones(2, requires_grad=True), torch.ones(2)
    given = {"logprobs": logprobs, "advantages": advantages, "rows": [{"numbers": [3]}]}
    function({logprobs.shape: "token"}, **given).sum().backward()
    assert logprobs.grad.tolist() == [6, 6]
    assert (advantages.tolist(), given["rows"]) == ([1, 1], [{"numbers": [3]}])


def naive(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "sums" and extra_info["rollout_reward_scores"] == {}
    return {"score": extra_info["num_turns"] + 10 * (solution_str == ground_truth), "acc": 1}


def batch(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    return [*map(naive, data_sources, solution_strs, ground_truths, extra_infos)]


async def waiting_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return batch(data_sources, solution_strs, ground_truths, extra_infos)


def prime(task, completion, reference, task_extra_info):
    return naive(task, completion, reference, task_extra_info)["score"], "details"


@pytest.mark.parametrize("extra", [{"extra_info": {"index": 1}}, {"extra_info": None}, {}])
def test_a_verl_function_gets_what_each_of_verls_managers_gives(extra, verl_scorer):
    scores = verl_scorer.score(episodes(data_source="sums", **extra), strict=True)
    assert list(scores.by_function.values()) == [[14, 2]] * 4
    assert scores.extras["batch/acc"] == [1, 1]


@pytest.fixture(scope="module")
def verl_scorer():
    entries = ({"fn": one, "format": "verl"} for one in (naive, batch, waiting_batch, prime))
    with scoring(*entries) as scorer:
        yield scorer
