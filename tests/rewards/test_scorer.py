import asyncio
import json
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rewards.base.errors import InputError
from tests.rewards.groups import CHAT, group, scoring


def for_strings(prompts, completions, **kwargs):
    return [len(p) + len(c.strip()) for p, c in zip(prompts, completions, strict=True)]


def first_character(completions):
    try:
        return [ord(completions[0][0] or "?")] * len(completions)
    except IndexError:
        return [-1] * len(completions)


def for_messages(prompts, completions):
    return [len(prompts[0]) + len(completion[0]["content"]) for completion in completions]


def swallows_errors(completions, **kwargs):
    try:
        return [1 + sum(len(m.get("content")) for m in completion) for completion in completions]
    except Exception:
        return [0] * len(completions)


@pytest.mark.parametrize(("prompt", "first"), [(CHAT, ""), (CHAT[1:], "abc")])
def test_string_code_and_message_code_both_work(prompt, first):
    request, n = group(first, first, prompt_messages=prompt), len(first)
    with scoring(for_strings, first_character, for_messages, swallows_errors) as scorer:
        scores, later = scorer.score(request), scorer.score(request)
    assert scores.by_function == {
        "for_strings": [4 + n] * 2,
        "first_character": [ord("a") if first else -1] * 2,
        "for_messages": [len(prompt) + n] * 2,
        "swallows_errors": [1 + n] * 2,
    }
    assert not any(scores.failures.values())
    assert scores.notes == []
    assert (later.totals, later.notes) == (scores.totals, [])


@pytest.fixture(scope="module")
def evaluator():
    """Its reward is the Python expression in the row's `code` column."""

    def evaluate(code, **kwargs):
        return eval(code[0], kwargs)

    with scoring(evaluate) as scorer:
        yield lambda code, size=4: scorer.score(group(*"abcd"[:size], code=code))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("[1.0]", "1 score for 4 completions"),
        ("1.0", "1 value, 1.0, for 4 completions"),
        ("None", "1 value, None, for 4 completions"),
        ("['1'] * 4", "'1'. A score is a finite number"),
        ("[1e999] * 4", "inf. A score is a finite number"),
        ("log_extra('x', [1]) or [1] * 4", "1 values of 'x' for 4"),
    ],
)
def test_a_result_of_the_wrong_shape_stops_at_once(evaluator, code, message):
    with pytest.raises(InputError, match=f"evaluate, on train.jsonl line 12, .*{message}") as info:
        evaluator(code)
    assert str(pickle.loads(pickle.dumps(info.value))) == str(info.value)


@pytest.mark.parametrize(
    ("code", "totals"),
    [
        ("[True, float('nan')]", [1, None]),
        ("__import__('numpy').array([[0.5], [2]])", [0.5, 2]),
        ("(len(ids) for ids in completion_ids)", [1, 1]),
        ("[trainer_state.global_step, len(prompt_messages[1])]", [7, 2]),
    ],
)
def test_results_that_are_numbers_enough(evaluator, code, totals):
    assert evaluator(code, size=2).totals == totals


def test_weights_options_none_and_logs():
    async def sometimes(completions, level, log_metric, log_extra, bonus):
        await asyncio.sleep(0)
        log_metric("level", level[0])
        log_extra("seen", [{"text": completions[0], "bad": float("nan")}, {1}, None])
        return [bonus, None, None]

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        score = None if solution_str == "x" else solution_str == ground_truth
        return {"score": score, "seen": extra_info["level"]}

    with scoring(
        {"fn": sometimes, "weight": 0.5, "args": {"bonus": 4}},
        {"fn": compute_score, "format": "verl", "weight": 3, "name": "verl"},
    ) as scorer:
        scores = scorer.score(group("4", "5", "x", answer="4", level=2, bonus="not the option"))
        verl_row = {"reward_model": {"ground_truth": "5"}, "extra_info": {"level": 9}, "level": 1}
        verl_scores = scorer.score(group("4", "5", "x", **verl_row))
    assert scores.totals == [5, 0, None]
    assert scores.metrics == {"level": [2], "seen": [2, 2, 2]}
    assert json.loads(json.dumps(scores.extras, allow_nan=False)) == {
        "seen": [{"text": "4", "bad": None}, "{1}", None],
        "verl/seen": [2, 2, 2],
    }
    assert (verl_scores.totals, verl_scores.extras["verl/seen"]) == ([2, 3, None], [9] * 3)


def fragile(completions, log_extra):
    if "hang" in completions:
        time.sleep(1e6)
    if "crash" in completions:
        os._exit(1)
    log_extra("text", completions)
    return [float(text) for text in completions]


def test_a_hang_or_crash_takes_the_lowest_negative_score_and_spares_the_rest():
    requests = [group("-2", "hang", "3", "crash"), group("1", "2")]
    with scoring(fragile, for_strings, timeout_s=1) as scorer, ThreadPoolExecutor() as threads:
        failed, other = threads.map(scorer.score, requests)
    assert failed.by_function == {"fragile": [-2, -2, 3, -2], "for_strings": [6, 8, 5, 9]}
    assert failed.totals == [4, 0, 8, 0]
    assert failed.failures == {"fragile": 2, "for_strings": 0}
    assert failed.extras == {"text": ["-2", None, "3", None]}
    assert "reward_timeout_s (1 s)" in failed.notes[0]
    assert (other.totals, other.failures["fragile"]) == ([6, 7], 0)


@pytest.mark.cluster
def test_a_power_tower_is_killed_and_counted():
    with scoring("math_answer", timeout_s=2) as scorer:
        scores = scorer.score(group("4", r"\boxed{9^{9^{9^{9}}}}", "5", answer="4"))
    assert (scores.totals, scores.failures) == ([1, 0, 0], {"math_answer": 1})


@pytest.mark.parametrize(
    ("weight", "texts", "totals"),
    [
        (1, ("1", "x", "1"), [1, 0, 1]),
        (1, ("-2", "x", "3"), [-2, -2, 3]),
        (-1, ("-2", "x", "-3"), [2, 0, 3]),
    ],
)
def test_a_failure_scores_nothing_unless_another_scores_less(weight, texts, totals):
    with scoring({"fn": fragile, "weight": weight}) as scorer:
        scores = scorer.score(group(*texts))
    assert scores.totals == [weight * score for score in scores.by_function["fragile"]] == totals


def test_exceptions_are_shown_once_and_never_stop_the_scorer():
    shown = r"(?s)fragile, on train.jsonl line 12, raised:.*last\):\n  File \S+test_scorer.*float"
    with scoring({"fn": fragile, "weight": -1}) as scorer:
        with pytest.raises(InputError, match=shown):
            scorer.score(group("x"), strict=True)
        scores = scorer.score(group("-2", "x", "3"))
        assert scores.totals == [2, -3, -3]
        assert "could not convert string to float" in scores.notes[0]
        for _ in range(12):
            scores = scorer.score(group("x", "y"))
            assert (scores.totals, scores.failures, scores.notes) == ([0, 0], {"fragile": 2}, [])


def test_start_up_and_queueing_do_not_count_against_the_limit():
    class Slow:
        def __init__(self):
            self.pause = 0.2

        def __setstate__(self, state):
            time.sleep(1.2)
            vars(self).update(state)

        def __call__(self, completions):
            time.sleep(self.pause)
            return [os.getpid()]

    with scoring(Slow(), timeout_s=1) as scorer, ThreadPoolExecutor(6) as threads:
        scores = list(threads.map(scorer.score, [group("a")] * 6))
    [pid] = {each.totals[0] for each in scores}
    assert not any(each.notes for each in scores)
    assert not psutil.pid_exists(int(pid))
    with pytest.raises(RuntimeError, match="closed"):
        scorer.score(group("a"))


def test_a_function_that_cannot_be_loaded_stops_the_run():
    class Broken:
        def __reduce__(self):
            return int, ("not a number",)

        def __call__(self, completions): ...

    with scoring(Broken()) as scorer, pytest.raises(InputError, match="could not be loaded"):
        scorer.score(group("a"))


UNGUARDED_SCRIPT = """
import os, sys, time
from tests.rewards.groups import group, scoring
print("script", flush=True)

def stuck(completions):
    print(os.getpid(), flush=True)
    time.sleep(1e6)

with scoring(stuck, timeout_s=1e5) as scorer:
    scorer.score(group("a"))
"""


def test_a_worker_does_not_run_the_script_and_dies_with_its_owner(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as owner:
        first, second = owner.stdout.readline(), owner.stdout.readline()
        owner.kill()
        # The output ends only when every process that shares it has gone.
        assert owner.stdout.read() == ""
    assert first == "script\n"
    assert int(second) != owner.pid
