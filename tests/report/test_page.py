import json
import re
import subprocess
import sys

import pytest
from scipy.stats import ttest_rel

from learner.report import page
from learner.storage.run_files import read_metrics
from rewards.base.errors import InputError
from tests.report.stored import (
    completion,
    evaluation,
    group,
    healthy,
    picture,
    write_lines,
    write_run,
)


@pytest.fixture
def report(tmp_path):
    """Writes a report, and gives the data in it."""

    def report(*runs):
        page.write_report(runs, tmp_path / "report.html")
        text = (tmp_path / "report.html").read_text()
        return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', text)[1])

    return report


def test_it_imports_nothing_heavy():
    code = "import sys, learner.report.page, learner.monitoring.trackers; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "ray", "transformers", "wandb", "mlflow", "tensorboardX"} & set(loaded)


def test_a_line_still_being_written_is_left_out(tmp_path):
    run = write_run(tmp_path / "run", [healthy(1)])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"training_iteration": 2, "rew')
    assert list(read_metrics(run)) == [healthy(1)]


def test_trials_are_found_once_and_named(tmp_path, report):
    first = write_run(tmp_path / "sweep" / "a" / "run")
    write_run(tmp_path / "sweep" / "b")
    assert [run["name"] for run in report(tmp_path / "sweep", first)["runs"]] == ["a", "b"]


def test_mistakes_name_the_folder_or_the_line(tmp_path, report):
    with pytest.raises(InputError, match="missing isn't a folder"):
        report(tmp_path / "missing")
    with pytest.raises(InputError, match="holds no run"):
        report(tmp_path)
    run = write_run(tmp_path / "run", rollouts={"000001": [group(), {"completions": [3]}]})
    with pytest.raises(InputError, match=r"000001\.jsonl line 2 has a completion"):
        report(run)
    (run / "metrics.jsonl").write_text('{"training_iteration": 1}\noops\n')
    with pytest.raises(InputError, match=r"metrics\.jsonl line 2 isn't JSON"):
        report(run)


def test_only_a_report_is_overwritten(tmp_path, report):
    run = write_run(tmp_path / "run")
    assert report(run)["runs"][0]["iterations"] == 0
    write_run(run, [healthy(1)])
    assert report(run)["runs"][0]["iterations"] == 1
    before = (run / "config.yaml").read_text()
    with pytest.raises(InputError, match="isn't a report"):
        page.write_report([run], run / "config.yaml")
    assert (run / "config.yaml").read_text() == before


def test_a_long_run_is_thinned_but_keeps_extremes_and_past_warnings(tmp_path, report):
    lines = [healthy(iteration, 2000) for iteration in range(1, 2001)]
    lines[1234]["policy_ratio/max"] = 77.0
    for line in lines[700:730]:
        line["completions/clipped_ratio"] = 1.0
    (run,) = report(write_run(tmp_path / "run", lines))["runs"]
    (ratio,) = (curve for curve in run["curves"] if curve["chart"].startswith("Policy ratio"))
    assert (len(ratio["x"]), ratio["x"][-1], max(ratio["high"])) == (500, 2000, 77.0)
    (past,) = run["diagnoses"]
    assert 700 < past["first"] < past["last"] < 740 and not past["current"]
    assert run["seconds"] == {"sampling": 12000, "update": 6000, "weight_sync": 1000, "other": 1000}


def test_rollouts_fit_their_budget_and_span_each_run(tmp_path, report, monkeypatch):
    monkeypatch.setattr(page, "MAX_ROLLOUT_BYTES", 60_000)
    files = {f"{i:06}": [group(completions=[completion("word " * 900)])] * 2 for i in range(1, 101)}
    runs = [write_run(tmp_path / name, rollouts=files) for name in "ab"]
    (runs[0] / "rollouts" / "000002.jsonl").write_text("a file that is never read\n")
    sample = report(*runs)["rollouts"]
    assert len(json.dumps(sample["groups"], separators=(",", ":"))) <= 60_000
    assert not sample["complete"] and sample["storedFiles"] == 200
    for run in (0, 1):
        iterations = {g["iteration"] for g in sample["groups"] if g["run"] == run}
        assert {1, 100} <= iterations and any(30 < i < 70 for i in iterations)


def test_images_come_only_from_the_rollouts_folder(tmp_path, report):
    run = write_run(tmp_path / "run")
    parts = [picture(run), picture(run, "../outside.jpg"), picture(run, str(run / "outside.jpg"))]
    (run / "rollouts" / "link.jpg").symlink_to(run / "outside.jpg")
    parts += [{"type": "image", "file": name} for name in ("link.jpg", "gone.jpg", "000001.jsonl")]
    write_lines(run / "rollouts" / "000001.jsonl", [group([{"role": "user", "content": parts}])])
    assert list(report(run)["rollouts"]["images"]) == ["images/a.jpg"]


def test_the_first_and_last_evaluations_are_compared_prompt_by_prompt(tmp_path, report):
    before, after = [0, 0, 1, 1, 0, 0], [1, 1, 0, 1, 0, 1]
    changed = group("Another question", task=6)
    files = {
        "000000-evaluation": evaluation(*before, 0) + evaluation(0, set="one"),
        "000005-evaluation": evaluation(*before),
        "000010-evaluation": [*evaluation(*after)[::-1], changed, *evaluation(1, set="one")],
    }
    main, one = report(write_run(tmp_path / "run", rollouts=files))["runs"][0]["comparisons"]
    assert (main["iterations"], main["prompts"]) == ([0, 10], 6)
    interval = ttest_rel(after, before).confidence_interval()
    mean, margin = main["change"].values()
    assert (mean - margin, mean + margin) == pytest.approx(tuple(interval))
    assert [first["prompt"][-1] for first, _ in main["won"]["examples"]] == ["0", "1", "5"]
    assert [[a["reply"] for a in pair] for pair in main["lost"]["examples"]] == [
        ["Scores 1", "Scores 0"]
    ]
    assert (one["set"], one["change"]) == ("one", {"mean": 1, "margin": None})


def test_a_prompt_that_its_env_failed_to_show_stays_in_the_comparison(tmp_path, report):
    failed = group("The row's own prompt", [completion("", 0, failed=True)], task=1)
    files = {"000000-evaluation": evaluation(1, 1), "000001-evaluation": [*evaluation(1), failed]}
    (compared,) = report(write_run(tmp_path / "run", rollouts=files))["runs"][0]["comparisons"]
    assert (compared["prompts"], compared["change"]["mean"]) == (2, -0.5)


def test_a_lone_reward_is_drawn_once_and_a_ratio_keeps_its_digits(tmp_path, report):
    line = healthy(1) | {"policy_ratio/max": 1.000002, "policy_ratio/min": 0.999998}

    def charts():
        (run,) = report(write_run(tmp_path / "run", [line]))["runs"]
        return {curve["chart"]: curve for curve in run["curves"]}

    assert "Reward: correct" in charts()
    del line["rewards/format/mean"]
    assert [title for title in charts() if "reward" in title.lower().split()[:2]] == [
        "Total reward"
    ]
    assert charts()["Policy ratio: min, mean, max"]["high"] == [1.000002]


def test_two_runs_last_evaluations_are_compared_row_by_row_in_any_order(report, tmp_path):
    def evaluated(name, scores, step=1, **settings):
        groups = [one | {"row": f"line {one['task']}"} for one in evaluation(*scores)][::step]
        groups = [one | {"task": number} for number, one in enumerate(groups)]
        return write_run(tmp_path / name, [healthy(1)], {"000001-evaluation": groups}, **settings)

    first, second = [0, 0, 1, 1, 0, 0.5], [1, 1, 1, 0, 1, 0.5]
    other = evaluated("c", second, rewards=["exact_match"])
    _, *later = report(evaluated("a", first), evaluated("b", second, -1), other)["runs"]
    (compared,), (unlike,) = (run["againstFirst"] for run in later)
    assert (compared["won"]["count"], compared["lost"]["count"]) == (3, 1)
    low, high = ttest_rel(second, first).confidence_interval()
    assert compared["change"] == pytest.approx({"mean": 1 / 3, "margin": (high - low) / 2})
    assert (compared["alike"], unlike["alike"]) == (True, False)


@pytest.mark.parametrize(
    ("flat", "settings", "flagged"),
    [
        ((), {}, False),
        (("evaluation/reward", "evaluation/pass@1"), {}, True),
        (("evaluation/pass@1",), {"pass_reward": "correct"}, True),
        (("evaluation/reward", "reward", "rewards/correct/mean", "rewards/format/mean"), {}, False),
    ],
)
def test_a_reward_that_rises_without_the_held_out_score_is_flagged(
    report, tmp_path, flat, settings, flagged
):
    lines = [healthy(n) for n in range(1, 101)]
    for line in lines:
        line |= {"evaluation/pass@1_stderr": 0.03} if "evaluation/pass@1" in line else {}
        line |= {key: 0.3 + line["training_iteration"] % 3 / 100 for key in flat if key in line}
    (run,) = report(write_run(tmp_path / "run", lines, **settings))["runs"]
    texts = [one["text"] for one in run["diagnoses"] if "cohort rescore" in one["text"]]
    assert len(texts) == flagged
    assert all("rewards/format/mean rose from" in text and flat[0] in text for text in texts)
