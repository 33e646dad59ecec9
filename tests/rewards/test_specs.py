import functools
import pickle

import pytest

import rewards
from rewards.base.errors import InputError
from rewards.specs import check_columns, prepare


def solved(completions, solution, bonus=0): ...


def compute_score(solution_str, ground_truth): ...


def test_names_are_unique_and_records_pickle():
    prepared = prepare([solved, {"fn": solved, "weight": -2}, lambda: 0, lambda: 1, "think_format"])
    assert [(reward.name, reward.weight) for reward in prepared] == [
        ("solved", 1),
        ("solved_2", -2),
        ("lambda", 1),
        ("lambda_2", 1),
        ("think_format", 1),
    ]
    assert pickle.loads(pickle.dumps(prepared)) == prepared


def test_every_public_name_is_a_function():
    assert [getattr(rewards, name).__name__ for name in rewards.__all__] == rewards.__all__


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("math_anwser", "Did you mean 'math_answer'"),
        ("org/rm-8b", "fn: reward_model, args: {model_id: org/rm-8b}"),
        ("/x/mine.py", "Write /x/mine.py:function"),
        (3, "3 must be a function"),
        ({"weight": 1}, "`fn` is missing"),
        ({"fn": solved, "wieght": 1}, "Did you mean 'weight'"),
        ({"fn": solved, "weight": "high"}, "weight of solved is 'high'"),
        ({"fn": solved, "weight": float("nan")}, "finite number"),
        ({"fn": solved, "format": "message"}, "Did you mean 'messages'"),
        ({"fn": solved, "args": [1]}, "must map option names"),
        ({"fn": solved, "args": {"bonsu": 1}}, "Did you mean 'bonus'"),
        ({"fn": solved, "args": {"completions": []}}, "passes 'completions'"),
        ("regex_match", "needs pattern"),
        ({"fn": "regex_match", "args": {"pattern": "("}}, "valid regular expression"),
        (functools.partial(rewards.regex_match, patern="a"), "Did you mean 'pattern'"),
        ({"fn": "soft_length_penalty", "args": {"buffer": 0}}, "buffer .* is 0.*greater than 0"),
        ({"fn": "judge", "args": {"model": "m"}}, "needs base_url"),
    ],
)
def test_a_bad_entry_is_named_with_its_remedy(entry, message):
    with pytest.raises(InputError, match=rf"rewards\[1\]: .*{message}"):
        prepare(["think_format", entry])


def test_annotations_can_ask_for_messages():
    def nested(completions: list[list[dict[str, str]]]): ...
    def quoted(completions: "List[List[dict]]"): ...  # noqa: F821
    def either(completions: list[list[dict]] | list[str]): ...

    formats = [reward.format for reward in prepare([nested, quoted, either])]
    assert formats == ["messages", "messages", "auto"]


@pytest.mark.parametrize(
    ("entry", "enough", "wrong", "message"),
    [
        (solved, ["solution", "prompts"], ["solutions"], "'solution'.*Did you mean 'solutions'"),
        ("think_format", [], ["completions"], "column 'completions' can't reach"),
        ({"fn": compute_score, "format": "verl"}, ["answer"], ["gold"], "takes ground_truth"),
        (compute_score, ["solution_str", "ground_truth"], ["answer"], "format: verl"),
    ],
)
def test_columns_are_checked_against_parameters(entry, enough, wrong, message):
    prepared = prepare([entry])
    check_columns(prepared, enough)
    with pytest.raises(InputError, match=message):
        check_columns(prepared, wrong)
