import copy
import json
import math
import threading

import pytest
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ruamel.yaml import YAML

from learner import GRPO, GRPOConfig
from learner.settings import config_files, yaml_text
from learner.settings.key_hints import KEY_HINTS
from learner.settings.keys import Trait
from learner.settings.validation import KEYS, Settings, keys_with
from rewards.base.errors import InputError


def from_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    return GRPOConfig.from_yaml(tmp_path / "run.yaml")


def test_it_is_an_rllib_algorithm_with_flat_keys():
    config = GRPOConfig().training(lr=2e-5).learners(num_learners=2).env_runners(temperature=0.5)
    assert issubclass(GRPO, Algorithm)
    assert isinstance(config, AlgorithmConfig)
    assert (config.lr, config.num_learners, config.temperature) == (2e-5, 2, 0.5)
    given = {"lr": 2e-5, "num_learners": 2, "temperature": 0.5}
    for key in KEYS:
        assert getattr(config, key) == given.get(key, getattr(Settings(), key)), key
    # RLlib has defaults of its own for these, which must not show through.
    for key in ("lr", "grad_clip", "seed"):
        assert (
            getattr(GRPOConfig(), key)
            == getattr(Settings(), key)
            != getattr(AlgorithmConfig(), key)
        )


def test_scientific_notation_is_a_number(tmp_path):
    config = from_text(tmp_path, "lr: 2e-5\nengine_args: {x: 1e-3}\nsystem_prompt: no")
    assert (config.lr, config.engine_args, config.system_prompt) == (2e-5, {"x": 1e-3}, "no")
    assert config_files.read_arguments(["lr=2e-5", "system_prompt=Note: 1", "seed=3"]) == {
        "lr": 2e-5,
        "system_prompt": "Note: 1",
        "seed": 3,
    }


def test_a_misspelled_key_is_refused_however_it_is_given(tmp_path):
    def by_attribute():
        config = GRPOConfig()
        config.num_generatons = 4
        config.build_algo()

    ways = [
        lambda: from_text(tmp_path, "num_generatons: 4"),
        lambda: GRPOConfig().training(num_generatons=4),
        lambda: GRPOConfig().update_from_dict({"num_generatons": 4}),
        lambda: GRPO(config={"num_generatons": 4}),
        by_attribute,
    ]
    for way in ways:
        with pytest.raises(InputError, match="Did you mean 'num_generations'"):
            way()


@pytest.mark.parametrize("temperature", [0, -1, math.nan, 10, 50, 0.001])
def test_a_temperature_out_of_range_is_refused(temperature):
    with pytest.raises(InputError, match=r"temperature is .* from 0.01 up to.* 10"):
        GRPOConfig().env_runners(temperature=temperature).build_algo()


def test_evaluation_may_be_greedy():
    assert GRPOConfig().evaluation(eval_temperature=0).settings().eval_temperature == 0


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("learning_rate", "use lr"),
        ("per_device_train_batch_size", r"prompts_per_iteration.*/ num_generations"),
        ("num_iterations", "num_epochs"),
        ("model", "model_id"),
        ("train_batch_size", "prompts_per_iteration"),
        ("r", "use lora_rank"),
        ("total_epochs", "use iterations"),
        ("max_response_length", "use max_completion_length"),
        ("actor_rollout_ref.rollout.n", "use num_generations"),
    ],
)
def test_another_trainers_name_is_answered_with_ours(key, advice, tmp_path):
    with pytest.raises(InputError, match=advice):
        GRPOConfig().training(**{key: 1})
    with pytest.raises(InputError, match=advice):
        from_text(tmp_path, f"{key}: 1")
    assert not KEY_HINTS.keys() & set(KEYS)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_generations": 1}, "num_generations is 1, but must be greater than or equal to 2"),
        ({"iterations": True}, "iterations is True, but must be a number"),
        ({"engine": "sglang"}, "engine is 'sglang', but must be 'auto', 'vllm' or 'transformers'"),
        ({"lr": [[0, 1e-3]]}, "lr is"),
        ({"num_gpus_per_learner": 0.5}, "share_gpus"),
        ({"minibatch_size": 12}, "multiple of num_generations"),
        ({"evaluation_interval": 2}, "eval_dataset isn't"),
        ({"engine_args": {"hf_token": "secret"}}, "HF_TOKEN"),
        ({"output_dir": "s3://bucket/run"}, "checkpoint_dir"),
        ({"output_dir": "x", "checkpoint_dir": "s3://id:secret@bucket/run"}, "holds a password"),
        ({"gamma": 0.9}, "gamma has no effect"),
    ],
)
def test_a_bad_value_is_named(keys, message):
    with pytest.raises(InputError, match=message) as caught:
        GRPOConfig().training(**keys).validate()
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("lr: 1\nlr: 2", "utf-8", "duplicate key"),
        ("- lr", "utf-8", "key: value"),
        ("", "utf-8", "key: value"),
        ("lr: [1", "utf-8", "line 1"),
        ("lr: 1", "utf-16", "UTF-8"),
        ("format_version: 99", "utf-8", "Upgrade"),
        ("lr: !!python/object/apply:os.getpid []", "utf-8", "python/object"),
        ("rewards: &a [*a]", "utf-8", "100,000 values"),
        ("#" * (2 << 20), "utf-8", "1 MiB"),
        ("seed: 1\nlr:\xa01\nbeta: 0", "utf-8", "line 2 has a no-break space"),
        ("rewards:\n\xa0 - math_answer", "utf-8", "line 2 has a no-break space"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named(tmp_path, text, encoding, message):
    with pytest.raises(InputError, match=rf"(?s)run\.yaml.*{message}"):
        from_text(tmp_path, text, encoding)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    config = from_text(tmp_path, "lr: 2e-5\r\nsystem_prompt: |\r\n  a\r\n  é\r\n", "utf-8-sig")
    assert (config.lr, config.system_prompt) == (2e-5, "a\né\n")


def test_paths_are_relative_to_the_file_and_hub_ids_stay(tmp_path, monkeypatch):
    (tmp_path / "saved").mkdir()
    text = """
model_id: org/model
dataset: {source: saved, split: train}
eval_dataset: {near: held.csv, far: openai/gsm8k}
rewards: [math_answer, "mine.py:f", {fn: "mine.py:g", weight: 2}]
output_dir: out
"""
    monkeypatch.chdir("/")
    settings = from_text(tmp_path, text).settings()
    assert settings.model_id == "org/model"
    assert settings.dataset == {"source": f"{tmp_path}/saved", "split": "train"}
    assert settings.eval_dataset == {"near": f"{tmp_path}/held.csv", "far": "openai/gsm8k"}
    own = [f"{tmp_path}/mine.py:f", {"fn": f"{tmp_path}/mine.py:g", "weight": 2}]
    assert settings.rewards == ["math_answer", *own]
    assert settings.output_dir == f"{tmp_path}/out"


def test_any_key_can_be_a_search_space(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    space = {key: tune.grid_search(["a.jsonl", "b.jsonl"]) for key in KEYS}
    as_dict = GRPOConfig().training(**space).to_dict()
    assert {key: as_dict[key] for key in KEYS} == space
    monkeypatch.chdir("/")  # as a trial would
    trial = GRPOConfig().update_from_dict({"_folder": as_dict["_folder"], "dataset": "a.jsonl"})
    assert trial.settings().dataset == f"{tmp_path}/a.jsonl"


def test_python_objects_are_never_copied_and_are_stored_by_name():
    class Judge:
        lock = None

        def __call__(self, completions):
            return []

    judge, rows = Judge(), [{"prompt": "x"}]
    judge.lock = threading.Lock()
    config = GRPOConfig().training(dataset=rows, rewards=[judge, "math_answer"])
    assert copy.deepcopy(config).dataset is config.to_dict()["dataset"] is rows
    stored = json.loads(json.dumps(config_files.describe(config.settings())))
    assert stored["rewards"] == ["<from Python: Judge>", "math_answer"]
    with pytest.raises(InputError, match="dataset, rewards came from Python"):
        GRPOConfig().update_from_dict(stored).validate()


@pytest.mark.parametrize(
    ("keys", "ignored"),
    [
        ({"loss_type": "sapo", "epsilon": 0.1, "epsilon_high": 0.3}, ["epsilon", "epsilon_high"]),
        ({"loss_type": "cispo", "epsilon": 0.1, "epsilon_high": 3}, ["epsilon"]),
        ({"max_turns": 3, "invalid_action_reward": -1}, ["invalid_action_reward", "max_turns"]),
        ({"tools": [len], "max_turns": 3}, []),
        ({"advantage_fn": len, "scale_rewards": "none"}, ["scale_rewards"]),
        ({"sampler_correction": False, "sampler_correction_cap": 2}, ["sampler_correction_cap"]),
        ({"top_k": 5, "max_logprob_gap": 1}, []),
        ({"dataset": "x", "num_generations_eval": 4}, ["num_generations_eval"]),
        ({"env": "x", "num_generations_eval": 4, "reward_workers": 4}, ["reward_workers"]),
        ({"loss_type": "sapo", "epsilon": 0.2}, []),  # as a stored config has it
    ],
)
def test_a_key_that_the_others_leave_with_no_effect_is_named(keys, ignored):
    assert [warning.split()[0] for warning in Settings(**keys).ignored()] == ignored


def test_resuming_holds_a_run_to_exactly_the_keys_that_are_not_free():
    stored = dict.fromkeys(KEYS, "other")
    changed = {change.split()[0] for change in config_files.resume_conflicts(stored, Settings())}
    assert changed == set(KEYS) - set(keys_with(Trait.MAY_CHANGE))
    assert {"model_id", "seed", "beta"} <= changed
    assert not {"lr", "iterations", "num_learners"} & changed


MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(12)
)
ALIASES = f"a: &a [{'1,' * 20_000}]\nb: [{'*a,' * 25_000}]"


@pytest.mark.parametrize(
    "text", [MERGES, ALIASES, f"stop: [{'a,' * 500_000}]"], ids=["merges", "aliases", "list"]
)
def test_yaml_that_stands_for_too_many_values_is_refused(tmp_path, text):
    with pytest.raises(InputError, match="100,000 values"):
        from_text(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "a: [1e-3, 0x1f, 0o17, 017, 1_000, .inf, no, On, ~, '1', !!str 2, 2020-01-02, 1:30, -]",
        "a: &a {x: 1, y: [2]}\nb: {<<: *a, x: 3}\nc: *a",
        '---\na: |\n  one\n  two\nb: >-\n  three\n  four # five\nc: "\\u00e9\\n"\n...\n',
        "a: https://judge.invalid:80/v1\nb: [file.py:name, {fn: file.py:name}]\nc:\nd: 'é😀'",
    ],
)
def test_yaml_is_read_as_ruamel_reads_it(text):
    assert yaml_text.load(text) == YAML(typ="safe", pure=True).load(text)
