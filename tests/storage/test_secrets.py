import pytest

from learner import GRPO, GRPOConfig
from learner.report.page import write_report
from rewards.errors import InputError
from rewards.secrets import masked
from tests.runs import ROWS, cohort, write_project

CODE = """
import gymnasium

class Echo(gymnasium.Env):
    def __init__(self, api_key):
        self.api_key = api_key

    def reset(self, seed=None, options=None):
        return "Say something.", {}

    def step(self, action):
        return "", len(action), True, False, {}

def picky(completions, api_key, base_url):
    if len(completions) > 1:
        raise ConnectionError(f"{base_url} refused {api_key}")
    return [0.0]
"""


def project(folder, model_id, secret, **keys):
    args = {"api_key": secret, "base_url": f"https://me:{secret}@judge.invalid/v1"}
    own = {"env": "own.py:Echo", "env_config": {"api_key": secret}, "report_to": "tensorboard"}
    rewards = [{"fn": "own.py:picky", "args": args}]
    path = write_project(folder, model_id, rewards=rewards, **own | keys)
    (folder / "own.py").write_text(CODE)
    return path


def test_a_secret_is_nowhere_in_a_run_and_another_resumes_it(model_folder, tmp_path, local_ray):
    ran = cohort("train", project(tmp_path, model_folder, "sk-1"))
    assert ran.returncode == 0, ran.stderr
    assert "https://me:<secret>@judge.invalid/v1 refused <secret>" in ran.stderr
    write_report([run := tmp_path / "out"], run / "report.html")
    assert "sk-1" not in ran.stdout + ran.stderr
    assert [p for p in run.rglob("*") if p.is_file() and b"sk-1" in p.read_bytes()] == []

    with pytest.raises(InputError, match="held a secret, which wasn't stored"):
        GRPO.from_checkpoint(run / "checkpoints" / "000002", dataset=ROWS)
    resumed = GRPOConfig.from_yaml(
        project(tmp_path, model_folder, "sk-2", iterations=3)
    ).build_algo()
    try:
        result = resumed.train()
    finally:
        resumed.stop()
    assert result["training_iteration"] == 3
    assert "sk-2" not in str(result)


def test_a_refusal_quotes_no_secret(build):
    judge = {"fn": "judge", "args": {"base_url": "ftp://me:hunter2@judge.invalid", "model": "m"}}
    with pytest.raises(InputError, match="ftp://me:<secret>@judge") as refusal:
        build(rewards=[judge])
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "name", ["api_key", "apiKey", "OPENAI_API_KEY", "x-api-key", "token", "hf_token", "db_password"]
)
def test_text_under_a_secrets_name_is_masked_at_any_depth(name):
    assert masked({"a": [{name: "made-up-1"}]}) == {"a": [{name: "<secret>"}]}


def test_what_only_looks_like_a_secret_stays():
    plain = {"key": "answer", "eos_token": "</s>", "api_key_env": "KEY", "max_tokens": 5}
    plain["url"] = "https://judge.invalid:8000/v1?model=a@b"
    assert masked(plain) == plain
