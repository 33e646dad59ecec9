import pytest

from tests.cuda.process import patched_process


@pytest.fixture(scope="session")
def on_fake_gpu():
    """Calls a function in a process that has the fake GPU, and returns its result."""
    from tests.cuda import fake

    with patched_process(fake.pretend) as call:
        yield call
