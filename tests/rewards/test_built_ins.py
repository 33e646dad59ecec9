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


HARMONY = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}"
THOUGHTS = ["<think>{}</think>{}", "{}</think>{}", "<|channel>thought\n{}<channel|>{}", HARMONY]
THOUGHTS += ["[THINK]{}[/THINK]{}"]

# For each gold: what must score 1, and what must score 0.
WHOLE_ANSWERS = {
    "12 and 35": (
        [
            r"\boxed{12, 35}",
            "They are 35 and 12.",
            r"$\boxed{12}$ and $\boxed{35}$",
            "x = 12 or x = 35",
        ],
        [r"\boxed{35}", "12", r"\boxed{12, 35, 7}"],
    ),
    "2*sqrt(3)": (
        [r"\boxed{2\sqrt{3}}", "It is 2√3.", "sqrt(12)"],
        ["3", r"\boxed{2}", r"\boxed{3}"],
    ),
    "2": (
        ["Answer: 2.", "Answer: 2, which is even", "The answer is 2 (1 + 1).", "- 2", "It's 2!"],
        [
            r"Answer: 2 + \sqrt{3}",
            "Answer: 2x",
            "Answer: 2 pi",
            "1 or 2 or 3",
            "#### 2 or 3",
            "2^5",
        ],
    ),
    "3": (
        ["So x = 3", "1 apple + 2 apples = 3 apples", "(it makes 3)", "1 x 3 = 3", "a 3-step plan"],
        [
            *("1 or 2 or 3", "1, 2, 3", "2 cats or 3 cats", "2, or maybe 3", "Answer: 3 (or 4)"),
            *(r"\boxed{2} or \boxed{3}", r"\boxed{2 \text{ or } 3}", "<answer>2 or 3</answer>"),
            *("1 + 2", "5 - 3", "sqrt(3)", "x + 3", "It is not 3.", "2:3", "1 + 3 ="),
        ],
    ),
    r"2 + \sqrt{3}": ([r"Answer: 2 + \sqrt{3}", r"So we get \sqrt{3} + 2."], ["Answer: 2"]),
    "x**2 + 1": (["The answer is x^2 + 1.", "y = 1 + x²"], ["1", "2"]),
    "C": (
        [
            *("C", "c", "(C)", "C. 12", "Answer: C", "The answer is **C** because 3 > 2."),
            *(r"\boxed{\textbf{(C)}\ 12}", r"\boxed{\text{C}}", "The correct option is (C) 12"),
        ],
        [r"\boxed{B}", "Answer: C or D", "Certainly B", r"\boxed{C + 1}", "C is wrong", "12", ""],
    ),
    "A": (["Answer: A", "The answer is A because it fits"], ["Answer: A triangle, so B"]),
    "ABD": (["ABD", r"\boxed{A, B, D}", "Answer: A, B and D"], ["AB", r"\boxed{ABCD}"]),
    "0.0000001": (["1e-7", r"\boxed{10^{-7}}"], ["0.0000004", "0", r"\boxed{4 \times 10^{-7}}"]),
    r"2 \times 10^{-20}": (["2e-20"], ["3e-20", r"\boxed{10^{-20}}"]),
    "(0.0000001, 1)": (["(1e-7, 1)"], ["(0.0000004, 1)"]),
    "1e-5": (["0.00001"], ["0.00002", "5"]),
    "10000": ([r"\boxed{10\,000}", r"10\,000", r"\boxed{10{,}000}", "It is 10 000."], ["10"]),
    "30": (["30°", r"\boxed{30^\circ}", r"\boxed{30°}", "It is 30 degrees"], ["3°"]),
    "12.5": ([r"\boxed{12.5\%}", "12.5%", r"12.5\%"], ["125%"]),
    "50%": (["50%", "0.5", "50"], ["0.5%", "5000%"]),
    r"\frac{1}{3}": (["0.333333", "1/3"], ["0.33"]),
    "1000000": (["1,000,000", "1e6"], ["1000001"]),
}


@pytest.mark.parametrize("gold", WHOLE_ANSWERS)
def test_an_answer_is_graded_whole(gold):
    right, wrong = WHOLE_ANSWERS[gold]
    expected = dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
    assert {one: math_answer([one], [gold])[0] for one in expected} == expected


@pytest.mark.parametrize("form", THOUGHTS)
def test_only_what_follows_the_thought_is_graded(form):
    unclosed = (form.partition("{}")[0] or "<think>") + r"so \boxed{42}"
    replies = [("It is 41", "42"), (r"\boxed{42}", "I was wrong, and can't tell."), ("42", "")]
    completions = [*(form.format(*pair) for pair in replies), unclosed]
    assert math_answer(completions, [42] * 4) == exact_match(completions, [42] * 4) == [1, 0, 0, 0]
    assert think_format(completions) == [1, 1, 0, 0]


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
