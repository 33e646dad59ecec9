from concurrent.futures import ThreadPoolExecutor

import pytest

from rewards import exact_match, math_answer, regex_match, soft_length_penalty, think_format

TALK = " I checked this 3 times, and hope that it helps you with question 2." * 6


@pytest.mark.parametrize(
    ("gold", "completion", "score"),
    [
        ("6", "6", 1),
        (6, "So she has 6 apples.", 1),
        ("She earns 2 * 617.\n#### 1,234", "That makes $1234.", 1),
        ("#### 1,234", r"\boxed{1,234}", 1),
        ("#### -3", "It falls to -3.", 1),
        ("#### -3", "10-3", 0),
        ("0.5", r"\frac{1}{2}", 1),
        (r"\frac{1}{2}", "It is 1/2.", 1),
        (1e-5, "0.00001", 1),
        ("42", r"\boxed{42}" + TALK, 1),
        ("42", "#### 42" + TALK, 1),
        ("42", "<answer>42 apples</answer>" + TALK, 1),
        ("42", "The answer is **42**." + TALK, 1),
        ("42", "The answer is 12 + 30 = 42." + TALK, 1),
        (r"2\sqrt{3}", r"\boxed{2}", 0),
        (r"2\sqrt{3}", r"so $\sqrt{12}$.", 1),
        ("3", r"so it is 2\sqrt{3}", 0),
        ("42", "12 + 30 = 42", 1),
        ("42", r"\(12 + 30 = 42\)", 1),
        ("42", "12 + 30", 0),
        ("42", "To find the answer, add 12 and 30 to get 42", 1),
        ("6", "It costs $5 and then $6", 1),
        ("42", "#### 1. Add\n#### Step 2\nWe get 42", 1),
        ("42", r"\boxed{42}, no: \boxed{41}", 0),
        ("42", r"<think>\boxed{41}</think>It is 42", 1),
        ("50", "about 50%", 1),
        ("(1, 2)", r"\boxed{\left(1,2\right)}", 1),
        ("x^2+1", r"\boxed{1 + x^{2}}", 1),
        (["7", "8"], "8", 1),
        ("42", "", 0),
        ("42", r"\boxed{}", 0),
        ("no idea at all", "42", None),
        ("???", "42", None),
        ("", "42", None),
        (None, "42", None),
        (float("nan"), "42", None),
    ],
)
def test_math_answer_grades_each_form_of_gold(gold, completion, score):
    assert math_answer([completion], [gold]) == [score]


def test_math_answer_works_outside_the_main_thread():
    with ThreadPoolExecutor(2) as threads:
        scores = threads.map(math_answer, [[r"\boxed{\frac{2}{4}}"], ["1"]], [["0.5"]] * 2)
    assert list(scores) == [[1], [0]]


def test_think_format_when_the_template_opens_the_thought():
    assert think_format(["sum</think>4", "<think>\nsum</think>\n4"]) == [1, 1]
    wrong = ["4", "<think>sum", "sum</think> ", "a</think>b</think>4", "so <think>a</think>4", ""]
    assert think_format(wrong) == [0] * 6


def test_exact_match():
    completions = [" Paris\n", "hm</think><answer>Paris</answer>", "paris", "Paris or Rome"]
    assert exact_match(completions, ["Paris"] * 4) == [1, 1, 0, 0]
    assert exact_match(["paris"], ["#### Paris"], ignore_case=True) == [1]
    assert exact_match(["7", "7", ""], ["007", 7, None]) == [0, 1, None]


def test_regex_match_takes_text_or_messages():
    completions = ["a 12", [{"role": "assistant", "content": "12"}], "a"]
    assert regex_match(completions, pattern=r"\d+") == [1, 1, 0]
    assert regex_match(completions, pattern=r"\d+", full=True) == [0, 1, 0]


def test_soft_length_penalty():
    ids = [[0] * length for length in (0, 6, 7, 10, 12)]
    assert soft_length_penalty(ids, max_length=10, buffer=4) == [0, 0, -0.25, -1, -1]
