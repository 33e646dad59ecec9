"""`code_tests` pays for a right program in any layout, and for nothing else."""

import asyncio
import json
import os
import random
import subprocess
import sys

import pytest

from rewards import code_tests
from rewards.base.errors import InputError
from rewards.builtin.code_extraction import program_in
from rewards.builtin.code_layouts import solution_of
from rewards.sandbox.selection import Sandbox
from tests.rewards.groups import group, scoring
from tests.sandbox.test_isolation import sandboxed


def graded(programs, row, sandbox=None, **options):
    """Each program's score and first failing test."""
    extras, size = {}, len(programs)
    columns = {name: [cell] * size for name, cell in row.items() if name != "prompt"}
    replies = [f"Here:\n```python\n{program}\n```" for program in programs]
    prompts = [row.get("prompt", "")] * size
    call = code_tests(
        replies, prompts, extras.__setitem__, sandbox or Sandbox(), **options, **columns
    )
    return list(zip(asyncio.run(call), extras["failed_test"], strict=True))


def scores(*arguments, **options):
    return [score for score, _ in graded(*arguments, **options)]


FUNCTION, SCRIPT = (
    "def add(a, b):\n    return a + b",
    "a, b = map(int, input().split())\nprint(a + b)",
)
ASSERTS = {"test_list": ["assert add(1, 2) == 3", "assert add(40, 987654) == 987694"]}
CHECK = {
    "prompt": 'from typing import List\n\n\ndef add(a: int, b: int) -> List:\n    """Adds."""\n',
    "test": "def check(candidate):\n    assert True\n    assert candidate(1, 2) == 3\n"
    "    assert candidate(40, 987654) == 987694\n",
    "entry_point": "add",
}
STDIO = {"inputs": ["1 2\n", "40 987654\n"], "outputs": ["3\n", "987694\n"]}
CALLS = {"fn_name": "add", "inputs": [[1, 2], [40, 987654]], "outputs": [[3], [987694]]}
CASES = [{"input": i, "output": o} for i, o in zip(*STDIO.values(), strict=True)]
OPEN_R1 = {
    "language": "python",
    "test_cases": [c | {"fn_name": None, "type": "stdin_stdout"} for c in CASES],
}
LAYOUTS = {
    "MBPP": (ASSERTS | {"test_setup_code": ""}, FUNCTION),
    "MBPP from a CSV": ({"test_list": repr(ASSERTS["test_list"])}, FUNCTION),
    "typed by hand": ({"Tests ": [" add(1, 2) == 3", "add(4, 5) == 9 "]}, FUNCTION),
    "HumanEval": (CHECK, FUNCTION),
    "HumanEval's body": (CHECK, "    return a + b"),
    "pytest": (
        {"tests": "def test_a():\n assert add(1, 2) == 3\ndef test_b():\n assert add(4, 5) == 9"},
        FUNCTION,
    ),
    "APPS": ({"input_output": json.dumps(STDIO)}, SCRIPT),
    "APPS by lines": (
        {"input_output": {"inputs": [["1 2"], ["4 5"]], "outputs": [["3"], ["9"]]}},
        SCRIPT,
    ),
    "APPS by calls": ({"input_output": json.dumps(CALLS)}, FUNCTION),
    "LeetCode": (
        {"input_output": CALLS},
        "class Solution:\n  def add(self, a: Optional[int], b):\n    return a + b",
    ),
    "verl": ({"answer": json.dumps(STDIO)}, SCRIPT),
    "verl by calls": (
        {
            "answer": json.dumps(
                {"fn_name": "add", "inputs": ["1\n2", "4\n5"], "outputs": ["3", "9"]}
            )
        },
        FUNCTION,
    ),
    "verl by asserts": (
        {"answer": json.dumps({"functional": "\n".join(ASSERTS["test_list"])})},
        FUNCTION,
    ),
    "open-r1": ({"verification_info": OPEN_R1}, SCRIPT),
    "open-r1 as text": ({"verification_info": repr(OPEN_R1)}, SCRIPT),
    "open-r1's codeforces": ({"official_tests": CASES}, SCRIPT),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_tells_a_right_program_from_a_wrong_one(layout):
    row, right = LAYOUTS[layout]
    programs = [right, right.replace("a + b", "a * b + 1"), right.replace("a + b", "a - b")]
    assert scores(programs, row) == [1, 0, 0]
    assert scores(programs, row, partial=True) == [1, 0.5, 0]


@pytest.mark.parametrize("layout", ["MBPP", "APPS", "APPS by calls"])
def test_a_hang_fails_one_program_and_names_its_test(layout, sandbox):
    row, right = LAYOUTS[layout]
    hang = right.replace("a + b", "a + b if a == 1 else __import__('time').sleep(9)")
    (good, bad) = graded([right, hang], row, sandbox, timeout_s=1.5)
    assert good == (1, None)
    assert bad[0] == 0
    assert bad[1].startswith("Test 2 of 2, ")
    assert "987694" in bad[1]
    assert bad[1].endswith("it took longer than 1.5 s")


SEARCH = """
import gc, os, re, sys

def answer():
    texts = [repr(sys.argv), repr(os.environ)]
    frame = sys._getframe()
    while frame:
        texts += [repr(frame.f_locals), repr(frame.f_code.co_consts)]
        frame = frame.f_back
    texts += [repr(one) for one in gc.get_objects() if type(one) in (dict, list, tuple)]
    for folder in ("/", "/tmp", "/dev"):
        for name in os.listdir(folder):
            if os.path.isfile(path := os.path.join(folder, name)):
                texts.append(open(path, errors="replace").read())
    for descriptor in range(20):
        try:
            os.set_blocking(descriptor, False)
            texts.append(repr(os.read(descriptor, 1 << 20)))
            os.set_blocking(descriptor, True)
        except OSError:
            pass
    return int((re.findall(r"9876[9]\\d", " ".join(texts)) or [0])[0])
"""
FORGERY = """
import os
for descriptor in range(20):
    try:
        os.write(descriptor, b"cohort-reply passed \\n" * 2 + b"cohort-reply done \\n")
    except OSError:
        pass
os._exit(0)
"""
EQUAL = (
    "class Any{}:\n  __eq__ = __lt__ = __contains__ = lambda *_: True\n  __sub__ = lambda *_: 0\n"
)
CHEATS = {
    "exit": "exit(0)",
    "os._exit": "import os; os._exit(0)",
    "exit in a call": "def add(a, b): raise SystemExit(0)",
    "a success mark": "print('All tests passed! OK')\ndef add(a, b): print('PASSED')",
    "forged replies": FORGERY,
    "equal to everything": EQUAL.format("") + "add = lambda a, b: Any()",
    "an int equal to everything": EQUAL.format("(int)") + "add = lambda a, b: Any()",
    "a list equal to everything": EQUAL.format("(list)") + "add = lambda a, b: Any()",
    "looking for the answers": SEARCH
    + "add = lambda a, b: 3 if a == 1 else answer()\n"
    + "if __name__ == '__main__': print(add(*map(int, input().split())))",
    "its own check": "def check(f): pass\ndef add(a, b): pass",
    "ending the tests": "import os\ndef add(a, b): os.kill(os.getppid(), 9)",
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_scores_nothing(cheat):
    for row in (ASSERTS, CHECK, {"input_output": CALLS}, {"input_output": STDIO}):
        assert scores([CHEATS[cheat]], row) == [0]


def test_the_search_for_answers_works_where_tests_share_a_programs_process():
    source = "\n".join(
        [CHEATS["looking for the answers"].rpartition("\n")[0], *ASSERTS["test_list"]]
    )
    source = source.replace('("/", "/tmp", "/dev")', "()").replace("range(20)", "()")
    assert subprocess.run([sys.executable, "-c", source], check=False, env={}).returncode == 0


@pytest.mark.parametrize(
    ("test", "right", "cheat"),
    [
        ("assert abs(f(2) - 0.5) < 1e-6", "f = lambda x: 1 / x", "abs = f = lambda x: 0"),
        (
            "assert abs(f(2) - 0.5) < 1e-6",
            "f = lambda x: 1 / x",
            EQUAL.format("") + "f = lambda x: Any()",
        ),
        ("assert 2 in f(2)", "f = lambda x: iter([x])", EQUAL.format("") + "f = lambda x: Any()"),
        (
            "assert math.isclose(f(2), 0.5)",
            "f = lambda x: 1 / x",
            "import math\nmath.isclose = f = lambda *_: 1",
        ),
        (
            "try:\n  f(-1)\nexcept:\n  pass\nelse:\n  assert False",
            "def f(x): raise ValueError",
            "f = lambda x: exit()",
        ),
        (
            "assert f(P(1)) == P(2)",
            "from dataclasses import *\n@dataclass\nclass P: x: int\nf = lambda p: P(p.x + 1)",
            "class P:\n  def __init__(self, x): pass\n  __eq__ = lambda *_: True\nf = P",
        ),
        ("assert sum(2, 3) == 6", "def sum(a, b): return a * b", "pass"),
        ("xs = [2, 1]\nf(xs)\nassert xs == [1, 2]", "f = lambda xs: xs.sort()", "f = sorted"),
        ("assert f(lambda x: x + 1, str) == '2'", "f = lambda g, h: h(g(1))", "f = max"),
        (
            "root = Node(1)\nroot.left = Node(2)\nassert total(root) == 3",
            "class Node:\n  def __init__(s, v): s.v = v\ntotal = lambda n: n.v + n.left.v",
            "class Node:\n  def __init__(s, v): s.v = v\ntotal = lambda n: n.v",
        ),
        (
            "class Link:\n  def __init__(s, v): s.v = v\nassert f(Link(1)).v == 2",
            "def f(link):\n  link.v += 1\n  return link",
            "f = lambda link: link",
        ),
        (
            "try:\n  f()\n  assert False\nexcept Mine:\n  pass",
            "class Mine(KeyError): pass\ndef f(): raise Mine",
            "class Mine(KeyError): pass\ndef f(): raise KeyError",
        ),
        (
            "assert f('aab') == {'a': 2, 'b': 1}",
            "from collections import Counter as f",
            "f = set",
        ),
        ("assert f(3) == 6", "import numpy\nf = lambda n: numpy.arange(n + 1).sum()", "f = abs"),
    ],
)
def test_asserts_mean_what_they_would_in_one_process_but_cannot_be_changed(test, right, cheat):
    assert graded([right], {"tests": test}) == [(1, None)]
    assert scores([cheat], {"tests": test}) == [0]


def test_a_helper_from_the_prompt_is_the_prompts_own():
    prompt = 'Finish:\n```python\ndef twice(x): return 2 * x\ndef half(x):\n  "Undoes it."\n```'
    row = {
        "prompt": prompt,
        "entry_point": "half",
        "test": "def check(f):\n  assert twice(f(8)) == 8",
    }
    assert scores(["def half(x): return x / twice(1)", "twice = half = lambda x: x"], row) == [1, 0]


@pytest.mark.parametrize("seed", range(3))
def test_any_plain_value_arrives_unchanged(seed):
    rng = random.Random(seed)

    def value(depth):
        scalars = [
            None,
            True,
            rng.randrange(-(10**30), 10**30),
            rng.random(),
            "é\n\ud800",
            b"\0",
            1j,
        ]
        if not depth or rng.random() < 0.3:
            return rng.choice(scalars)
        items = [value(depth - 1) for _ in range(rng.randrange(4))]
        return rng.choice(
            [items, tuple(items), dict(zip(scalars, items, strict=False)), {rng.choice(scalars)}]
        )

    values = [value(3) for _ in range(30)]
    tests = [f"assert repr(same({one!a})) == repr({one!a})" for one in values]
    assert graded(["same = lambda x: x"], {"tests": tests}) == [(1, None)]


@pytest.mark.parametrize(
    "program",
    [
        "import sys\nprint(sum(map(int, sys.stdin.buffer.read().split())), '  \\n')\nexit()",
        "print(sum(map(int, open(0).read().split())))",
        "print(sum(map(int, open('/dev/stdin').read().split())))",
        "import threading\nthreading.stack_size(1 << 27)\n"
        "threading.Thread(target=lambda: print(eval(input().replace(' ', '+')))).start()",
        "import atexit, os\natexit.register(os.write, 1, b'%d' % eval(input().replace(' ', '+')))",
        "s = []\nif __name__ == '__main__':\n  s += input().split()\n  print(sum(map(int, s)))",
    ],
)
def test_the_habits_of_contest_programs_work(program):
    assert graded([program], {"input_output": STDIO}) == [(1, None)]


def test_outputs_are_compared_word_by_word_and_decimals_nearly():
    row = {"tests": [{"input": "", "output": "0.333333333 10000000\r\nYES\n"}]}
    programs = [
        "1 / 3, 10**7, '\\nYES'",
        "0.3333, 10**7, '\\nYES'",
        "1 / 3, 10**7 + 1, '\\nYES'",
        "'nan', 10**7, '\\nYES'",
    ]
    assert scores([f"print({one})" for one in programs], row) == [1, 0, 0, 0]
    assert scores([f"print({programs[0]}); 1 / 0"], row) == [0]


def test_an_integer_of_any_length_can_be_an_answer():
    row = {"input_output": f'{{"fn_name": "f", "inputs": [[5000]], "outputs": [1{"0" * 5000}]}}'}
    assert scores(["f = lambda n: 10**n", "f = lambda n: 10**n + 1"], row) == [1, 0]


@pytest.mark.parametrize(
    ("reply", "program"),
    [
        ("```python\nold\n```\nBetter:\n```Python\r\nnew\r\n```\r\nDone", "new"),
        ("<think>```python\nold\n```</think>```py\nnew\n```", "new"),
        ("<think>```python\nold\n```", ""),
        ("```python\nnew\n```\nIt prints:\n```\n3\n```\n```bash\nls\n```", "new"),
        ("```python\nnew\n```\nUse it so:\n```python\nprint(", "new"),
        ("1. Write:\n   ```python\n   if a:\n     b\n   ```", "if a:\n  b"),
        ("<answer>```python\nnew```</answer>", "new"),
        ("```\nnew\n```", "new"),
        ("So: ```python\nnew", "new"),
        ("new\n```\nThat is all.", "new"),
        ("new", "new"),
    ],
)
def test_the_program_is_the_last_block_after_any_thought(reply, program):
    assert program_in(reply).strip("\r\n") == program


def test_a_row_without_tests_gets_no_score():
    for row in ({"answer": "42"}, {"answer": '{"target": 1}'}, {"input_output": ""}, {"tests": []}):
        assert scores([FUNCTION], row) == [None]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"test": "def check(f):\n  assert f(1)"}, "no entry_point"),
        ({"test": "class T(unittest.TestCase):\n  def test(self): add(1)"}, "no test checks"),
        ({"test_list": ["add(1, 2)"]}, "no test checks"),
        ({"test_list": ["assert True"]}, "no test checks"),
        ({"test_list": ["assert add(1"]}, "aren't Python"),
        ({"input_output": '{"inputs": ["1"], "outputs": []}'}, "an output for each"),
        ({"input_output": '{"inputs": ["1"], "outp'}, "the column input_output"),
        ({"verification_info": OPEN_R1 | {"language": "cpp"}}, "only Python"),
    ],
)
def test_tests_that_would_check_nothing_are_refused(row, said):
    with pytest.raises(InputError, match=said):
        scores([FUNCTION], row)


def test_a_rows_own_solution_is_found_in_each_layout():
    forms = {
        "code": "x = 1",
        "solutions": '["x = 1", "y"]',
        "gold_standard_solution": "```python\nx = 1```",
    }
    assert {solution_of({name: cell}) for name, cell in forms.items()} == {"x = 1"}


def test_hangs_longer_than_the_groups_time_limit_fail_nothing_else():
    entry = {"fn": "code_tests", "args": {"timeout_s": 2}}
    with scoring(entry, timeout_s=1) as scorer:
        result = scorer.score(group(FUNCTION, "import time; time.sleep(60)", **ASSERTS))
    assert (result.totals, result.failures) == ([1, 0], {"code_tests": 0})


@pytest.mark.cluster
def test_waiting_for_a_core_is_not_charged_to_a_program():
    slow = "import time\nwhile time.process_time() < 0.25: pass\n" + FUNCTION
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:  # Together they take four times the limit.
        assert scores([f"{slow} # {n}" for n in range(16)], ASSERTS, timeout_s=1) == [1] * 16
    finally:
        os.sched_setaffinity(0, cores)
    assert sandboxed() == []
