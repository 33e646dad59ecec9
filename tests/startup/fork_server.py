"""Imports the libraries once, and then forks for each proxy that `preloading` connects."""

import atexit
import gc
import importlib
import marshal
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from preloading import FOLDER

LIBRARIES = """
    ray.rllib.algorithms.algorithm ray.rllib.core.learner.torch.torch_learner ray.train.torch
    torch.distributed.checkpoint torch.distributed.fsdp transformers.modeling_layers
    transformers.models.auto.modeling_auto transformers.models.auto.processing_auto
    transformers.models.auto.tokenization_auto transformers.models.llama.modeling_llama
    ray.autoscaler._private.monitor ray.dashboard.head ray.dashboard.modules.reporter.reporter_agent
    aiohttp.web datasets jsonschema loky peft ruamel.yaml ray._private.authentication_test_utils
"""


def preload():
    """Imports the libraries. Returns what that added to `sys.path` and to the environment."""
    path, variables = list(sys.path), dict(os.environ)
    gc.disable()
    for name in LIBRARIES.split():
        importlib.import_module(name)
    gc.freeze()  # or each fork's collector would copy all of this process's pages
    gc.enable()
    added_path = [entry for entry in sys.path if entry not in path]
    return added_path, os.environ.items() - variables.items()


def serve(listener):
    """Returns only in a fork, with its proxy's socket. Exits once the tests have ended."""
    tests = os.pidfd_open(int(Path(os.environ[FOLDER], "pid").read_text()))
    Path(f"{listener.getsockname()}.ready").touch()
    forks = {}  # each one's pid, and a descriptor that tells of its end, by its proxy
    while True:
        ends = [end for _, end in forks.values()]
        proxies = [proxy for proxy in forks if proxy.fileno() >= 0]
        ready = select.select([tests, listener, *proxies, *ends], [], [])[0]
        if tests in ready:
            for pid, _ in forks.values():
                os.kill(pid, signal.SIGKILL)
            os._exit(0)
        for proxy, (pid, end) in list(forks.items()):
            if end in ready:
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                with proxy, suppress(OSError):  # It has been killed.
                    proxy.send(str(status).encode())
                os.close(forks.pop(proxy)[1])
            elif proxy in ready:
                pass_on_signal(proxy, pid)
        if listener in ready:
            proxy = listener.accept()[0]
            request, streams, *_ = socket.recv_fds(proxy, 1 << 20, 3)
            if not request:  # It was killed while it waited.
                proxy.close()
                continue
            if not (pid := os.fork()):
                for one in (listener, proxy, *forks):
                    one.close()
                for descriptor in (tests, *(end for _, end in forks.values())):
                    os.close(descriptor)
                return marshal.loads(request), streams
            forks[proxy] = pid, os.pidfd_open(pid)
            for descriptor in streams:
                os.close(descriptor)


def pass_on_signal(proxy, pid):
    number = proxy.recv(1)
    os.kill(pid, ord(number) if number else signal.SIGKILL)
    if not number:
        proxy.close()


def become(request, streams, added_path, added_variables):
    """Takes on the proxy's state. Returns its program, compiled."""
    sys.argv[:], code, (sys.executable, sys.prefix, path), variables, folder, blocked = request
    os.setsid()
    for target, descriptor in enumerate(streams):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(dict(added_variables) | variables)
    # Ray read its mode of authentication as it was imported.
    sys.modules["ray._private.authentication_test_utils"].reset_auth_token_state()
    # And which GPUs it may use, which the proxy that started the server may have hidden.
    visible = sys.modules["ray._private.utils"].get_visible_accelerator_ids()
    sys.modules["ray._private.worker"].global_worker.original_visible_accelerator_ids = visible
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    main = sys.modules["__main__"] = ModuleType("__main__")
    if code is None:
        script = Path(sys.argv[0]).absolute()
        main.__file__, first, code = str(script), str(script.resolve().parent), script.read_text()
    else:
        first = ""
    sys.path[:] = [*added_path, first, *path]
    importlib.invalidate_caches()
    return compile(code, getattr(main, "__file__", "<string>"), "exec")


def run(program):
    """Runs it, and exits as Python does, but for the second that unloading the libraries takes."""
    status = 0
    try:
        exec(program, vars(sys.modules["__main__"]))
    except SystemExit as error:
        status = error.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__.tb_next)
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # It is closed.
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    if os.fork():  # so that whatever ends the first proxy's children spares the server
        os._exit(0)
    added = preload()
    run(become(*serve(socket.socket(fileno=int(sys.argv[1]))), *added))
