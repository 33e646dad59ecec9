import pytest

from env_runners.episodes.agents import fork_client


@pytest.fixture
def agent(request, tmp_path, monkeypatch):
    """From a name in the test file's AGENTS to the keys of a run with that agent."""
    # These agents use a bare client, so their server needn't spend a second on OpenAI's.
    start = fork_client.START.replace("s.serve(", "s._warm_up = lambda: None; s.serve(")
    monkeypatch.setattr(fork_client, "START", start)
    (tmp_path / "mine.py").write_text(request.module.AGENTS)
    return lambda name: {"agent": f"{tmp_path}/mine.py:{name}", "rewards": []}
