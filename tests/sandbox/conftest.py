import pytest

HOSTED = """
import subprocess, sys

def run(code, stdin, timeout_s):
    done = subprocess.run([sys.executable, "-I", "-c", code], input=stdin, timeout=timeout_s,
                          text=True, capture_output=True)
    return "A banner of the service.\\n" + done.stdout
"""


@pytest.fixture(scope="session")
def hosted(tmp_path_factory):
    """A stand-in for a service. It isolates nothing, so it gets only harmless programs."""
    (file := tmp_path_factory.mktemp("hosted") / "service.py").write_text(HOSTED)
    return f"{file}:run"


@pytest.fixture(params=["bubblewrap", "hosted"])
def sandbox(request, hosted):
    from rewards.sandbox.selection import Sandbox

    return Sandbox.of(hosted if request.param == "hosted" else "bubblewrap")
