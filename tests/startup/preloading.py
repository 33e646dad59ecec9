"""Runs a program in a fork of a server that has imported torch, Ray and transformers already.

Those imports take about 12 s in each of Ray's workers and each `cohort` command. The process that
was started stays as a proxy for the fork: it passes on its signals, ends with the fork's status,
and takes the fork with it if it is killed. Only libraries are preloaded. The fork imports Cohort
itself, from wherever the proxy would have.
"""

import fcntl
import marshal
import os
import signal
import socket
import sys
import zlib
from contextlib import suppress

FOLDER = "COHORT_FORK_SERVERS"  # the variable that names the folder of the servers' sockets
# Names the servers' interpreter, for an environment that borrows that one's libraries.
PYTHON = "COHORT_FORK_PYTHON"
SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

# Libraries read these as they are imported, so each set of values gets a server of its own.
READ_ON_IMPORT = (
    *("HOME", "MKL_", "OMP_WAIT", "PYTHON", "TMPDIR"),
    *("HF_", "RAY_", "TRANSFORMERS_", "TRITON_INTERPRET"),
)
READ_LATER = (
    *("PYTHONPATH", "PYTHONBREAKPOINT", "HF_HUB_DISABLE_UPDATE_CHECK"),
    *("RAY_ADDRESS", "RAY_JOB_", "RAY_NODE_ID", "RAY_RAYLET_", "RAY_CLIENT_MODE", "RAY_LD_PRELOAD"),
    *("RAY_AUTH_", "RAY_EXPERIMENTAL_NOSET_", "RAY_worker_niceness"),
)


def run_in_fork(starts_server):
    """Has a server run this process's program, and exits as that does.

    Returns if there is no server yet, and the program isn't worth starting one for.
    """
    address = _address()
    if starts_server:
        _start_server(address)
    elif not os.path.exists(f"{address}.ready"):
        return
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    code = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-c" else None
    blocked = [*map(int, signal.pthread_sigmask(signal.SIG_BLOCK, []))]
    interpreter = sys.executable, sys.prefix, sys.path
    request = sys.argv, code, interpreter, dict(os.environ), os.getcwd(), blocked
    socket.send_fds(server, [marshal.dumps(request)], [0, 1, 2])
    for number in SIGNALS:
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    status = int(server.recv(16))
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _python():
    return os.environ.get(PYTHON, sys.executable)


def _address():
    """The socket of the server for this interpreter and these variables."""
    variables = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(READ_ON_IMPORT) and not name.startswith(READ_LATER)
    )
    key = os.path.dirname(_python()), variables
    return f"{os.environ[FOLDER]}/{zlib.crc32(repr(key).encode()):x}"


def _start_server(address):
    """Starts a server if there is none. Proxies can connect at once, and wait for its imports."""
    with open(f"{address}.log", "a") as log:
        fcntl.lockf(log, fcntl.LOCK_EX)
        if os.path.exists(address):
            return
        import subprocess  # here, or every proxy would pay for it

        here = os.path.dirname(__file__)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen(128)
            subprocess.run(
                [_python(), f"{here}/fork_server.py", str(listener.fileno())],
                env=os.environ | {"PYTHONPATH": here},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                check=True,
            )
