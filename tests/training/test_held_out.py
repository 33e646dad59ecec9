"""A held-out score is of prompts that were never trained on."""

import json
import random

import pytest

from learner.plan.plan import Plan
from learner.records import Progress
from learner.report.before_and_after import before_and_after
from tests.runs import ROWS, rollouts, tiny_config
from tests.training.test_checkpoints import train
from tests.vision.models import noise


def questions(groups):
    return {group["prompt"][-1]["content"] for group in groups}


def test_a_held_out_file_inside_the_training_folder_is_not_trained_on(build, tmp_path, said):
    (data := tmp_path / "data").mkdir()
    for name, rows in (("rows", ROWS[:6]), ("held_out", ROWS[6:])):
        (data / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = {"dataset": data, "eval_dataset": data / "held_out.jsonl", "iterations": None}
    algorithm = build(output_dir=tmp_path / "run", **keys)
    results = train(algorithm, 5)
    trained = questions(group for batch in rollouts(tmp_path / "run") for group in batch)
    assert trained == {row["question"] for row in ROWS[:6]}
    assert algorithm.iterations == 3
    scores = results[2]["evaluation"]
    assert (scores["prompts/overlap"], scores["prompts/trained_on"]) == (4, 0)
    assert not any(result["prompts/too_long"] for result in results)
    assert any("4 of the prompts to evaluate are in dataset too" in line for line in said())


@pytest.mark.parametrize("seed", range(5))
def test_no_spelling_of_a_held_out_prompt_is_ever_drawn(model_folder, seed):
    rng = random.Random(seed)
    held = rng.sample(range(20), 6)
    spellings = ["Row {} ?", " Row {} ?\n", "Row  {} ?"]
    rows = [{"question": rng.choice(spellings).format(n), "n": n} for n in [*range(20)] * 2]
    chats = [{"prompt": [{"role": "user", "content": f"Row {n} ?"}]} for n in held]
    keys = {"dataset": rows, "eval_dataset": {"a": chats[:2], "b": chats[2:]}, "seed": seed}
    tasks = Plan.of(tiny_config(model_id=model_folder, **keys).settings()).training.draws(
        Progress()
    )
    drawn = {next(tasks)[0].row.columns["n"] for _ in range(80)}
    assert drawn == set(range(20)) - set(held)


def test_one_question_about_other_images_is_another_prompt(vlm_folder):
    rows = [{"question": "?", "image": noise(seed), "n": seed} for seed in range(4)]
    keys = {"model_id": vlm_folder("idefics3"), "dataset": rows[:3], "eval_dataset": rows[2:]}
    tasks = Plan.of(tiny_config(**keys).settings()).training.draws(Progress())
    assert {next(tasks)[0].row.columns["n"] for _ in range(8)} == {0, 1}


def test_a_score_on_the_training_rows_says_so(build, said):
    assert build(eval_dataset=ROWS).evaluate()["prompts/trained_on"] == 10
    assert any("the scores aren't held out" in line for line in said())


def test_rows_that_are_held_out_only_after_training_count_as_trained_on(build, tmp_path):
    first = build(output_dir=tmp_path)
    train(first, 2)
    first.stop()
    seen = questions(group for batch in rollouts(tmp_path) for group in batch)
    scores = build(output_dir=tmp_path, eval_dataset=ROWS[:7]).evaluate()
    assert scores["prompts/trained_on"] == sum(row["question"] in seen for row in ROWS[:7]) > 0


def test_a_run_with_held_out_rows_has_a_score_from_before_training(build, tmp_path):
    build(output_dir=tmp_path, eval_dataset=[{"question": "?"}], iterations=1).train()
    assert [one["iterations"] for one in before_and_after(tmp_path, 1)] == [[0, 1]]


def chat(system, question):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


@pytest.mark.parametrize("held_system", [None, "Be brief."])
def test_another_system_message_does_not_hide_a_held_out_question(model_folder, held_system):
    rows = [{"prompt": chat(f"You are tutor {n}.", f"Row {n}?"), "n": n} for n in range(5)]
    held = [{"prompt": chat(held_system, f"Row {n}?")[not held_system :]} for n in (1, 3)]
    worked = [{"prompt": row["prompt"], "completion": "So."} for row in rows]
    keys = {"dataset": rows, "eval_dataset": held, "demonstrations": worked}
    plan = Plan.of(tiny_config(model_id=model_folder, **keys).settings())
    assert plan.overlap.skipped == {"main": {1, 3}}
    assert plan.demonstrations.usable.tolist() == [0, 2, 4]


def test_a_system_message_that_holds_the_problem_tells_rows_apart(model_folder):
    rows = [{"prompt": chat(f"Passage {n}.", "Sum it up.")} for n in range(5)]
    keys = {"dataset": rows, "eval_dataset": rows[3:]}
    plan = Plan.of(tiny_config(model_id=model_folder, **keys).settings())
    assert plan.overlap.skipped == {"main": {3, 4}}
