import functools
import shutil
import subprocess
import sys
import threading

import pytest

from rewards.base.errors import InputError
from rewards.base.user_code.loading import is_reference, load
from rewards.base.user_code.pickling import name_of, serialize


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, source in files.items():
        (folder / f"{name}.py").write_text(source)
    return folder


def python(code, data=b"", cwd="/"):
    done = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True, cwd=cwd)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def elsewhere(pickled, statement="print(obj())"):
    loading = "import sys; from rewards.base.user_code.pickling import deserialize\n"
    loading += "obj = deserialize(sys.stdin.buffer.read())"
    return python(f"{loading}\n{statement}", pickled).decode().strip()


def test_references_are_told_from_hub_ids_and_env_ids():
    assert is_reference("/a b/c.py:score")
    assert not any(map(is_reference, ["org/model", "c.py", "c.py:", "package:Env-v0"]))


def test_a_file_named_rewards_can_import_the_built_ins(tmp_path):
    write(tmp_path, rewards="from rewards import think_format\nf = lambda: think_format(['x'])")
    assert elsewhere(serialize(load(f"{tmp_path}/rewards.py:f"))) == "[0.0]"


def test_a_file_runs_once_until_it_or_a_sibling_is_edited(tmp_path):
    write(tmp_path, mine="from edited import n\na = b = [n]", edited="n = 1")
    assert load(f"{tmp_path}/mine.py:a") is load(f"{tmp_path}/mine.py:b")
    write(tmp_path, mine="from edited import n\na = [-n]")
    assert load(f"{tmp_path}/mine.py:a") == [-1]
    write(tmp_path, edited="n = 22")
    assert load(f"{tmp_path}/mine.py:a") == [-22]


def test_two_folders_keep_their_own_siblings(tmp_path):
    for name in "ab":
        write(tmp_path / name, mine="from twin import value", twin=f"value = {name!r}")
    assert [load(f"{tmp_path}/{name}/mine.py:value") for name in "aba"] == list("aba")


@pytest.mark.parametrize(
    ("source", "reference", "message"),
    [
        ("", "absent.py:f", "no file .*absent.py"),
        ("def score(): ...", "mine.py:scoer", "no 'scoer'. Did you mean 'score'"),
        ("\ndef f(:", "mine.py:f", r"(?s)mine.py\", line 2.*SyntaxError"),
        ("x = 1 / 0", "mine.py:f", r"(?s)last\):\n  File \S+mine.py.*1 / 0.*ZeroDivisionError"),
    ],
)
def test_load_says_what_is_wrong(tmp_path, source, reference, message):
    write(tmp_path, mine=source)
    with pytest.raises(InputError, match=message):
        load(f"{tmp_path}/{reference}")


FILE = """
import dataclasses, functools, threading
import constants
LOCKS = {"main": threading.Lock()}
SCALE = 1

@functools.cache
def factorial(n):
    return n * factorial(n - 1) if n else 1

@dataclasses.dataclass
class Adder:
    extra: int
    def __call__(self):
        from constants import BASE
        with LOCKS["main"], constants.LOCK:
            return SCALE * factorial(3) + constants.BASE + BASE + self.extra

def guarded(lock):
    return lambda: lock.locked()

def fails():
    raise KeyError("the user's line")

adder, closure = Adder(4000), guarded(threading.Lock())
"""


def test_code_arrives_with_current_globals_where_its_files_are_missing(tmp_path):
    sibling = "import threading\nLOCK = threading.Lock()\nBASE = 100"
    folder = write(tmp_path / "gone", mine=FILE, constants=sibling)
    adder, closure, fails = (load(f"{folder}/mine.py:{n}") for n in ("adder", "closure", "fails"))
    fails.__globals__["SCALE"] = 2
    pickled = serialize([functools.partial(adder), closure, fails])
    shutil.rmtree(folder)
    printed = elsewhere(
        pickled,
        "import traceback; print(obj[0](), obj[1]())\n"
        "try: obj[2]()\nexcept KeyError: print(traceback.format_exc())",
    )
    assert printed.startswith("4212 False")
    assert 'raise KeyError("the user\'s line")' in printed


def test_a_script_function_takes_along_the_module_that_it_imports(tmp_path):
    write(tmp_path, own="LIMIT = 1\ndef limit(): return LIMIT")
    script = (
        "import sys, own; from rewards.base.user_code.pickling import serialize\n"
        "own.LIMIT, offset = 5, 10\n"
        "sys.stdout.buffer.write(serialize(lambda: own.limit() + offset))"
    )
    assert elsewhere(python(script, cwd=tmp_path)) == "15"


def test_an_unpicklable_closure_is_refused_with_the_remedy():
    lock = threading.Lock()

    def locked():
        return lock.locked()

    with pytest.raises(InputError, match=r"locked can't be sent.*_thread.lock.*file.py:name"):
        serialize(locked)


def test_name_of():
    class Grader:
        def __call__(self): ...

    callables = [functools.partial(write, 1), Grader(), lambda: 0]
    assert [name_of(each) for each in callables] == ["write", "Grader", "lambda"]


def test_the_driver_and_the_workers_import_nothing_heavy():
    code = (
        "import sys, rewards.records, rewards.specs, rewards.base.user_code.loading\n"
        "import rewards.scorer\n"
        "print({'torch', 'transformers', 'math_verify', 'openai', 'pydantic'} & set(sys.modules))"
    )
    assert python(code).strip() == b"set()"


def test_a_library_on_pythonpath_is_not_sent_with_the_users_code(tmp_path, monkeypatch):
    """As `pip install --target .` leaves it, under a name that isn't its package's."""
    write(tmp_path / "grader", __init__="from grader.rules import rule", rules="rule = lambda: 7")
    (tmp_path / "py_grader-1.0.dist-info").mkdir()
    record = "grader/__init__.py,,\ngrader/rules.py,,\n"
    (tmp_path / "py_grader-1.0.dist-info/RECORD").write_text(record)
    (tmp_path / "py_grader-1.0.dist-info/METADATA").write_text("Name: py-grader\nVersion: 1.0\n")
    write(tmp_path, mine="import grader\nscore = lambda: grader.rule() + 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    script = (
        "import sys, mine; from rewards.base.user_code.pickling import serialize\n"
        "sys.stdout.buffer.write(serialize(mine.score))"
    )
    pickled = python(script)
    assert b"grader.rules" not in pickled
    (tmp_path / "mine.py").unlink()
    assert elsewhere(pickled) == "8"
