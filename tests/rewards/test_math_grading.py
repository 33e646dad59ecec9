"""Answers that are more than a number, gold in other forms, and replies that were cut off."""

from dataclasses import replace

import numpy as np
import pytest

from rewards import exact_match, math_answer
from rewards.records import ScoredCompletion
from tests.rewards.groups import group, scoring

# For each gold: what must score 1, and what must score 0.
EQUATIONS = {
    "3x + 2y = 6": (
        [
            *("Answer: 3x + 2y = 6", "So the line is 3x + 2y = 6.", r"\boxed{2y + 3x = 6}"),
            *("The answer is $3x+2y=6$.", r"\boxed{3x + 2y - 6 = 0}", "#### 3x + 2y = 6"),
        ],
        ["6", "Answer: 3x - 2y = 6", r"\boxed{3x + 2y}", "x = 6", "Answer: 2 * 3 = 6"],
    ),
    "x + y = 4": (["x + y = 4", "4 = x + y"], ["4", r"\boxed{4}", "x - y = 4", r"\boxed{x = 4}"]),
    "x^2 + y^2 = 25": (["Answer: x^2 + y^2 = 25"], ["25", r"\boxed{25}"]),
    "xy = 6": (["Answer: xy = 6"], ["6"]),
    "x = 4": (["4", "x = 4", r"\boxed{x = 4}", "x = 2 + 2 = 4"], ["2x = 4", r"\boxed{x + y = 4}"]),
    "y = 2x + 1": (["y = 2x + 1", r"\boxed{2x + 1}", "Answer: y - 2x = 1"], ["1", "y = 2x"]),
    "f(x) = x^2": (["x^2", "f(x) = x^2"], ["2"]),
    "x = 1, y = 2": (["x = 1, y = 2"], ["2"]),
    "2x + 1": (["Answer: 2x + 1"], ["1"]),
    "2x": (["Answer: 2x"], ["2"]),
    "x + 2h": ([r"\boxed{2h + x}"], [r"\boxed{x + 2}"]),
    "x > 3": (["x > 3", r"\boxed{3 < x}"], ["3", "x < 3", r"\boxed{x \ge 3}"]),
    r"x \le 3": (["Answer: x <= 3", "x ≤ 3"], ["3", r"\boxed{3}"]),
}
QUALIFIED = {
    "4:30": (
        ["4:30", r"\boxed{4:30}", "It ends at 4:30 pm.", "04:30", r"\boxed{4\!:\!30}"],
        ["2:15", r"\boxed{2:15}", r"\boxed{\frac{2}{15}}", "30", "4:30:10"],
    ),
    "4:00": (["4:00", "At 4:00."], ["5:00", "0"]),
    r"4:30 \text{ p.m.}": (["4:30 PM", r"\boxed{4:30\text{ pm}}", "4:30"], ["4:30 a.m."]),
    r"\text{4:30 p.m.}": (["4:30 PM", r"\boxed{\text{4:30 p.m.}}"], ["4:30 am", "2:15 pm"]),
    "1:2:3": (["1:2:3"], ["1:6", "1:3:2"]),
    "2:3": (["2:3", "4:6", r"\boxed{\frac{2}{3}}"], ["3:2"]),
    "52_8": (
        ["52_8", r"\boxed{52_{8}}", "It is 52 in base 8.", "52₈", r"\boxed{(52)_8}"],
        ["52_7", r"\boxed{52_7}", "52", "42", "8", "53_8", "-52_8"],
    ),
    "52": ([r"\boxed{52_{10}}"], [r"\boxed{52_8}", "52_8"]),
    "1A_{16}": ([r"\boxed{1A_{16}}", "Answer: 1A_16"], [r"\boxed{1B_{16}}", "1"]),
    "5": (
        ["5 apples", r"\boxed{5\text{ cm}}", "She needs at least 5.", "5 more than Tom", "5 km"],
        [
            *("5 million", r"\boxed{5\text{ million}}", "Answer: 5 thousand dollars", "5k"),
            *("negative 5", "Answer: minus 5", "5 and a half", "5 squared", "5 factorial"),
            *("less than 5", r"\boxed{\text{more than } 5}", "half of 5", "5 sixths", "5ab"),
            *(r"\boxed{5!}", r"\boxed{5i}", r"\boxed{\pm 5}", r"\boxed{5\frac{1}{2}}", "5 1/2"),
            *(r"\boxed{5t}", r"\boxed{5xyz}", "x > 5", "x ≥ 5", "x ≠ 5", "5½", "5⁴", "5 ± 1"),
            *(r"\boxed{5.\overline{3}}", "the square root of 5", r"\boxed{x \neq 5}"),
        ],
    ),
    "2500000": (["2.5 million", r"\boxed{\$2.5 \text{ million dollars}}"], ["2.5", "2.5 billion"]),
    "5 million": (["5,000,000", "5 million"], ["5", "5 billion"]),
    "500000": (["5 hundred thousand"], ["5 hundred"]),
    "12": (["12 cm²", "It is 12 m^2."], ["12 or more", r"\boxed{12 \text{ or less}}"]),
    "-5": (["negative 5"], ["5"]),
    "2.5": (["2 and a half hours", "2 1/2", "2½"], ["2"]),
    r"0.\overline{3}": ([r"\boxed{0.\overline{3}}", "1/3"], ["0", "0.3"]),
    "5 cm": (["5", "5 centimeters", r"\boxed{5\text{ cm}}"], ["5 m", r"\boxed{5\,\text{km}}"]),
    "300 BC": (["300 BCE"], ["300 AD"]),
    "3t": ([r"\boxed{3t}", "Answer: 3t"], ["3", r"\boxed{3s}"]),
}
WORDS = {
    r"\text{even}": (
        [r"\boxed{even}", r"\boxed{\text{Even}}", "Answer: even", "The answer is **even**."],
        [r"\boxed{neve}", r"\boxed{odd}", r"\boxed{e^2 n v}", "even or odd", "not even", "2"],
    ),
    "yes": (
        [r"\boxed{yes}", "Yes.", "Yes, 7 is prime.", "<answer>YES</answer>", "#### yes"],
        [r"\boxed{sey}", "no", "yes or no", "Yes, or maybe no", "yesterday", "yes/no", ""],
    ),
    "no": ([r"\boxed{\text{No}}", "no"], [r"\boxed{on}", "no idea", "not sure"]),
    r"\text{east}": ([r"\boxed{East}"], [r"\boxed{\text{seat}}"]),
    "It has none.\n#### no solution": ([r"\boxed{\text{no solution}}"], ["no", "0"]),
    "BAD": ([r"\boxed{BAD}"], [r"\boxed{DAB}"]),
    "xy": ([r"\boxed{yx}", r"\boxed{x \cdot y}"], [r"\boxed{x}"]),
    "2abc": ([r"\boxed{2cba}", "Answer: 2abc"], ["2"]),
    "sin x": ([r"\boxed{\sin(x)}"], [r"\boxed{\cos(x)}"]),
    "pi": ([r"\boxed{\pi}"], [r"\boxed{ip}"]),
    "x-y": ([r"\boxed{-y + x}"], [r"\boxed{y-x}"]),
}
ANSWERS = EQUATIONS | QUALIFIED | WORDS


@pytest.mark.parametrize("gold", ANSWERS)
def test_equations_words_and_what_stands_beside_a_number_are_part_of_the_answer(gold):
    right, wrong = ANSWERS[gold]
    expected = dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
    assert {one: math_answer([one], [gold])[0] for one in expected} == expected


@pytest.mark.parametrize("function", [exact_match, math_answer])
@pytest.mark.parametrize(
    "gold",
    [
        {"target": ["Christiania", "Oslo"]},
        {"target": np.array(["Oslo"], dtype=object)},
        {"text": ["Oslo"], "answer_start": [7]},
        {"value": "Christiania", "aliases": ["Oslo"], "type": "Bergen"},
        '{"target": ["Oslo"]}',
        ("Oslo", None),
        [["Christiania"], ["Oslo"]],
    ],
)
def test_any_answer_that_the_gold_lists_is_accepted(function, gold):
    assert function(["Oslo", "Bergen", "7"], [gold] * 3) == [1, 0, 0]


def test_gold_with_no_answer_in_it_scores_nothing():
    golds = [{"target": []}, {"city": "Oslo", "land": "Norway"}, float("nan"), 7.0]
    assert exact_match(["Oslo", "Oslo", "nan", "7"], golds) == [None, None, None, 1]


CUT_OFF = {
    "First 6*7 = 42, and then we must subtract": 0,
    "First 6*7 = 42": 0,
    "We have 42 apples, of which": 0,
    r"So we get \boxed{42": 0,
    r"So we get \boxed{42}. To check this, we": 1,
    "The answer is 42. To see why, take 6 and": 1,
    "The answer to the question is 42, as": 1,
    "#### 42\nLet me": 1,
    "42\n\nThis is because": 1,
    "42": 1,
}


def test_a_number_that_a_cut_leaves_last_is_no_answer():
    def wrapping(completions: list[list[dict]], answer):
        return [math_answer([one], answer[:1])[0] for one in completions]

    def cut(request, *flags):
        pairs = zip(request.completions, flags, strict=True)
        return replace(request, completions=[one._replace(cut=flag) for one, flag in pairs])

    working = next(iter(CUT_OFF))
    [whole] = group(working).completions
    cut_earlier = ScoredCompletion(whole.text, whole.messages, [[0] * 99, [0] * 9], cut=True)
    with scoring("math_answer", wrapping) as scorer:
        scores = scorer.score(cut(group(*CUT_OFF, answer="42"), *[True] * len(CUT_OFF)))
        twins = scorer.score(cut(group(working, working, answer="42"), True, False))
        later = scorer.score(replace(group(answer="42"), completions=[cut_earlier]))
    assert scores.by_function == {name: [*CUT_OFF.values()] for name in ("math_answer", "wrapping")}
    assert twins.by_function["math_answer"] == [0, 1]
    assert later.totals == [2]
