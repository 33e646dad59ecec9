"""What code under bubblewrap can reach and use. Every file and server here is the test's own."""

import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import closing, suppress

import psutil
import pytest

from env_runners.episodes.python_tool import CodeError, PythonTool
from rewards.base.errors import InputError
from rewards.sandbox.bubblewrap import MAX_PROCESSES
from rewards.sandbox.selection import Sandbox


@pytest.fixture
def python():
    with closing(PythonTool(Sandbox(), 20)) as tool:
        yield tool


def sandboxed(parent=None):
    found = []
    for process in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * ("/sandbox.pyc" in process.cmdline())
    return found


def test_no_server_can_be_reached(python, tmp_path):
    name = f"\0cohort-{uuid.uuid4()}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(name)
        unix.listen()
        for family, address in (("AF_INET", tcp.getsockname()), ("AF_UNIX", name)):
            with pytest.raises(CodeError, match="ConnectionRefusedError"):
                python(f"import socket; socket.socket(socket.{family}).connect({address!r})")


def test_no_file_or_variable_of_the_users_can_be_seen(python, tmp_path, monkeypatch):
    (secret := tmp_path / "secret.txt").write_text("x")
    monkeypatch.setenv("COHORT_TEST_TOKEN", "x")
    paths = [str(secret), __file__, pytest.__file__, "/proc", "/etc"]
    assert python(f"import os; print(any(map(os.path.exists, {paths})))") == "False\n"
    assert (
        python("print([name for name in os.environ if 'TOKEN' in name or name == 'PATH'])")
        == "[]\n"
    )
    assert python("import site; [os.listdir(p) for p in site.getsitepackages()[:1]]") == "[[]]\n"


def test_only_its_own_temporary_folder_can_be_written(python):
    name = f"/tmp/cohort-{uuid.uuid4()}"
    assert python(f"open({name!r}, 'w').write('abc')") == "3\n"
    assert not os.path.exists(name)  # noqa: PTH110
    with closing(PythonTool(Sandbox(), 20)) as other:
        assert other("import os; os.listdir('/tmp')") == "[]\n"
    for folder in ("'/'", "'/dev'", "'/packages'", "os.path.dirname(os.__file__)"):
        with pytest.raises(CodeError, match=r"Read-only|Permission denied"):
            python(f"import os; open({folder} + '/new', 'w')")


def test_it_has_the_libraries_that_programs_use(python):
    code = "import numpy, sympy, multiprocessing as m\nwith m.Pool(2) as p: print(p.map(abs, [-1]))"
    assert python(code) == "[1]\n"


def test_processes_are_limited_even_for_root(python):
    code = """
import os, time
started = 0
try:
    while started < 200:
        if not os.fork():
            time.sleep(60)
        started += 1
except BlockingIOError:
    print(started)
"""
    assert MAX_PROCESSES // 2 < int(python(code)) < MAX_PROCESSES


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("bytearray(2 << 30)", "MemoryError"),
        (
            "import os, time\nos.fork(); os.fork(); data = b'x' * (400 << 20); time.sleep(60)",
            "more than 1024 MB",
        ),
        ("for n in range(99): open(str(n), 'wb').write(bytes(1 << 20))", "No space left"),
        ("import os; os.memfd_create('x')", "not implemented"),
        ("while True: print('x' * 9999)", r"characters left out(.|\n)*File too large"),
        ("import os\nwhile True: os.write(4, bytes(9999))", "sandbox's own channel"),
    ],
)
def test_memory_files_and_output_are_limited(python, code, said):
    with pytest.raises(CodeError, match=said) as error:
        python(code)
    assert len(str(error.value)) < 5000
    assert python("import os; [*map(os.remove, os.listdir())]; 1 + 1") == "2\n"


def test_it_cannot_make_namespaces_of_its_own(python):
    assert python("import ctypes; ctypes.CDLL(None).unshare(0x10000000)") == "-1\n"


DAEMON = "import os\nif not os.fork():\n    os.setsid()\n    while True: pass"


def test_what_a_call_leaves_running_is_paused_and_ends_with_the_episode(python):
    files = psutil.Process().num_fds()
    python(DAEMON)
    processes = sandboxed()
    while any(process.status() != psutil.STATUS_STOPPED for process in processes[2:]):
        time.sleep(0.01)
    assert len(processes) == 4  # bwrap, init, the interpreter and the daemon
    python.close()
    assert not any(process.is_running() for process in processes)
    assert psutil.Process().num_fds() <= files


def test_nothing_outlives_an_owner_that_is_killed():
    code = f"""
from rewards.sandbox.selection import SandboxLimits, Sandbox
session = Sandbox().start("interpreter", SandboxLimits(20))
session.send({DAEMON!r})
print(session.receive().kind, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as owner:
        assert owner.stdout.readline() == b"output\n"
        processes = sandboxed(owner.pid)
        assert len(processes) == 4
        owner.send_signal(signal.SIGKILL)
    alive = psutil.wait_procs(processes[2:], timeout=30)[1]
    assert alive == []


def test_the_tool_keeps_state_shows_errors_and_starts_afresh_after_a_hang(sandbox):
    with closing(PythonTool(sandbox, 1.5)) as python:
        assert python("x = 6\nprint('a', end='é')") == "aé"
        with pytest.raises(CodeError, match=r"^b\nZeroDivisionError: division by zero \(line 2\)$"):
            python("print('b'); x += 1\n1 / 0")
        assert python("x * 6") == "42\n"
        assert python("print(1); exit()") == "1\n"
        with pytest.raises(CodeError, match=r"longer than 1\.5 s\. All variables"):
            python("while True: pass")
        assert python("'x' in dir()") == "False\n"


@pytest.mark.parametrize(
    ("bwrap", "said"),
    [(None, "no bwrap on PATH"), ("echo No permissions to create new namespace >&2", "No permis")],
)
def test_where_it_cannot_start_the_message_gives_the_remedy(bwrap, said, tmp_path, monkeypatch):
    if bwrap:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{bwrap}\nexit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=rf"{said}(.|\n)*apt-get install(.|\n)*hosted one"):
        Sandbox().check()


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("none", "never runs outside a sandbox"),
        (lambda code: "", "function of code, stdin and timeout_s"),
        (lambda code, stdin, timeout_s: {"stdout": ""}, "return what it printed"),
        (lambda code, stdin, timeout_s: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_hosted_sandbox_that_does_not_work_is_refused(setting, said):
    with pytest.raises(InputError, match=said):
        Sandbox.of(setting).check()
