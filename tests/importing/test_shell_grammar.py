"""A keyword counts only where a shell takes it for one, and unfinished syntax is named."""

from pathlib import Path

import pytest

from learner.cli.importing.shell_interpreter import ShellScript
from rewards.base.errors import InputError


def commands(text):
    script = ShellScript(Path("run.sh"), text, {})
    return [" ".join(invocation.words) for invocation in script.invocations], script.notes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("for x in 1; do run done fi }; done", ["run done fi }"]),
        ("A=(if\n done); run ${A[@]}", ["run if done"]),
        ("case if in (do | if) run 1;; *) run 2; esac", ["run 1"]),
        ("if [[ a == a && b ]] then run 1; fi", ["run 1"]),
        ("f() (\n run $1\n)\nf 1; run 2", ["run 1", "run 2"]),
        ("function f\n{ { run 1; } }; f >done 2>&1", ["run 1"]),
    ],
)
def test_a_keyword_counts_only_in_its_position(text, expected):
    assert commands(text) == (expected, [])


def test_a_keyword_that_closes_nothing_is_noted():
    assert commands("run 1\nfi\nrun 2") == (["run 1", "run 2"], ["`fi` on line 2 wasn't followed."])


@pytest.mark.parametrize(
    ("text", "problem"),
    [("for x in 1", "has no `do`"), ("A=(1", r"has no `\)`"), ("run &&", "is incomplete")],
)
def test_unfinished_syntax_is_refused_with_its_line(text, problem):
    with pytest.raises(InputError, match=f"line 2 {problem}"):
        commands(f"run\n{text}")
