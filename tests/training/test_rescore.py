"""`cohort rescore` gives a reward function what the run gave it."""

import json
import re
import shutil
from pathlib import Path

import pytest

from learner import GRPOConfig
from learner.cli.rescoring.command import rescore
from rewards.base.errors import InputError
from tests.runs import ROWS, cohort, lines, rollouts, write_project
from tests.vision.models import noise

SAME = "Every score is as it was stored."
CODE = '''
import zlib

def everything(prompts, completions, completion_ids, prompt_messages, completion_messages,
               trainer_state, **columns):
    """Differs wherever an argument does."""
    state = vars(trainer_state).copy()
    lists = [prompts, completions, completion_ids, prompt_messages, completion_messages,
             state.pop("_longest_replies")]
    images = [[image.tobytes()] for image in columns.pop("image", ())]
    lists += [cells for _, cells in sorted(columns.items()) if type(cells) is list]
    return [zlib.crc32(ascii((own, state, images)).encode()) / 2**32 - 0.2 for own in zip(*lists)]

def picky(completion_ids):
    return [1 / (ids[0] % 2) if ids[0] % 5 else None for ids in completion_ids]

def gold(answer, completions):
    return [int(one) / 10 for one in answer]

def high_ids(completion_ids):
    return [sum(ids) / len(ids) for ids in completion_ids]

class Walk:
    def reset(self, seed=None, options=None):
        self.turn = 0
        return f"Walk {seed}.", {}
    def step(self, action):
        self.turn += 1
        return "On.", 1 / (len(action) % 4), self.turn == 2, False, {}
    def close(self):
        pass

def agent(row, base_url, api_key):
    from openai import OpenAI
    client = OpenAI(base_url=base_url, api_key=api_key)
    for n in range(2):
        asked = [{"role": "user", "content": f"Try {n}."}]
        reply = client.chat.completions.create(model="m", messages=asked).choices[0].message
    return len(reply.content) / 7
'''
REWARDS = ["more.py:everything", {"fn": "more.py:picky", "weight": -0.3}]


@pytest.fixture
def train(local_ray, model_folder, tmp_path):
    def train(model=model_folder, **keys):
        (tmp_path / "more.py").write_text(CODE)
        algorithm = GRPOConfig.from_yaml(write_project(tmp_path, model, **keys)).build_algo()
        for _ in range(algorithm.iterations):
            algorithm.train()
        algorithm.stop()
        return tmp_path / "out"

    return train


def report(run, **given):
    return "\n".join(rescore(run, given))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    "keys",
    [
        {"eval_dataset": {"a": "rows.jsonl"}, "system_prompt": "Be brief.", "max_eval_prompts": 2},
        {"env": "more.py:Walk"},
        pytest.param({"agent": "more.py:agent"}, marks=pytest.mark.cluster),
        {
            "dataset": None,
            "mixture": {
                "sums": {"dataset": "rows.jsonl", "eval_dataset": "rows.jsonl"},
                "walks": {"env": "more.py:Walk", "rewards": ["scoring.py:low_ids"]},
            },
            "max_eval_prompts": 2,
        },
    ],
    ids=["dataset", "env", "agent", "mixture"],
)
def test_an_unchanged_reward_gives_the_stored_scores(train, keys):
    run = train(rewards=REWARDS, **keys)
    groups = [group for path in run.glob("rollouts/*.jsonl") for group in lines(path)]
    completions = [one for group in groups for one in group["completions"]]
    assert any(one["failed"] for one in completions)
    said = report(run)
    assert f"Rescored {len(completions)} completions in {len(groups)} groups." in said
    assert SAME in said


def test_rows_with_one_question_are_told_apart_by_their_images(train, vlm_folder, tmp_path):
    for n in range(4):
        noise(n).save(tmp_path / f"{n}.png")
    write_rows(
        tmp_path / "seen.jsonl", [{"question": "What?", "image": f"{n}.png"} for n in range(4)]
    )
    run = train(vlm_folder("idefics3"), dataset="seen.jsonl", rewards=REWARDS[:1])
    assert re.search(rf"in 4 groups(.|\n)*{SAME}$", report(run))


def test_edited_code_and_other_rewards_show_what_moved(train, tmp_path):
    run = train()
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    completions = [
        one for batch in rollouts(run) for group in batch for one in group["completions"]
    ]
    source = (tmp_path / "scoring.py").read_text()
    (tmp_path / "scoring.py").write_text(source.replace("[sum", "[5 + sum"))
    assert "The order changes in 0 of 4 groups." in report(run)

    done = cohort("rescore", "out", "rewards=[more.py:high_ids]", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "In 4, a worse completion now beats a better one." in done.stdout
    now = [sum(ids) / len(ids) for one in completions for ids in one["token_ids"]]
    assert re.search(rf"high_ids +none +{sum(now) / 16:.4g} +16\n", done.stdout)
    assert done.stdout.count("    reply: ") == 5
    assert not re.search(r"[\0-\t\v-\x1f]", done.stdout)
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_rows_are_found_after_they_moved_and_a_mended_answer_counts(train, tmp_path):
    run = train(rewards=["more.py:gold"])
    used = [group["prompt"][0]["content"] for batch in rollouts(run) for group in batch]
    write_rows(tmp_path / "rows.jsonl", ROWS[::-1])
    assert SAME in report(run)
    rows = [row | {"answer": "99"} if row["question"] == used[0] else row for row in ROWS]
    write_rows(tmp_path / "rows.jsonl", [row for row in rows if row["question"] != used[1]])
    said = report(run)
    assert re.search(r"\ngold +\S+ +\S+ +4\n", said)
    assert "1 groups are left out" in said


def test_an_envs_row_that_was_edited_is_not_taken_for_another(train, tmp_path):
    run = train(env="more.py:Walk", rewards=["more.py:gold"])
    write_rows(tmp_path / "rows.jsonl", ROWS[::-1])
    assert SAME in report(run)
    write_rows(tmp_path / "rows.jsonl", [row | {"answer": "99"} for row in ROWS])
    with pytest.raises(InputError, match="4 groups are left out"):
        report(run)


def test_on_an_older_run_it_says_what_it_cannot_do(train, tmp_path):
    run = train(
        env="more.py:Walk", rewards=[{"fn": "more.py:gold", "weight": 3}, "scoring.py:low_ids"]
    )
    for path in run.glob("rollouts/*.jsonl"):
        groups = lines(path)
        for group in groups:
            del group["trainer_state"], group["row_digest"]
            for one in group["completions"]:
                del one["token_ids"], one["env_reward"]
        write_rows(path, groups)
    (tmp_path / "scoring.py").write_text("def low_ids(completion_ids): return 1 / 0")
    said = report(run)
    assert SAME in said
    assert "4 groups are from before Cohort stored token ids" in said


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_released_run_can_be_rescored(version, tmp_path):
    stored = Path(__file__).parents[1] / "stored" / version
    run = next(config.parent for config in stored.rglob("metrics.jsonl"))
    shutil.copytree(run, tmp_path / "run")
    entry = {"fn": "regex_match", "args": {"pattern": ""}}
    said = report(tmp_path / "run", rewards=[entry], dataset=None, eval_dataset=None)
    assert re.search(r"regex_match +none +1 ", said)
    assert "from before Cohort stored token ids" in said


def test_a_mistake_gets_a_message(build, tmp_path):
    build(output_dir=tmp_path).train()
    write_rows(tmp_path / "rows.jsonl", ROWS)
    given = {"rewards": ["exact_match"], "dataset": str(tmp_path / "rows.jsonl")}
    assert "exact_match" in report(tmp_path, **given)
    mistakes = {
        "came from Python": {},
        "lr doesn't change a stored score": {"lr": 1},
        "requires 'answer'": given | {"dataset": None},
    }
    for said, keys in mistakes.items():
        with pytest.raises(InputError, match=said):
            report(tmp_path, **keys)
    with pytest.raises(InputError, match="isn't a run's output_dir"):
        report(tmp_path / "rollouts")
    write_rows(tmp_path / "rollouts" / "000001.jsonl", [{"completions": [{"messages": []}]}])
    with pytest.raises(InputError, match=r"000001\.jsonl line 1 isn't a group"):
        report(tmp_path, **given)
