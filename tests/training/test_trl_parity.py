"""Our loss and gradients against the installed TRL's, on one model and one batch."""

import copy

import numpy as np
import pytest
import torch
from datasets import Dataset

from env_runners.group_summary import GroupSummary
from env_runners.prompts.row_records import MAIN, Row
from env_runners.records import Episode, Group, Sampling, Task, TokenPath
from learner.core.forward.policy import FAST, Policy
from learner.core.objective.losses import CORRECTIONS, LOSSES
from learner.driver.advantages import AdvantageEstimator
from learner.settings.validation import Settings
from rewards.records import Scores
from tests import learner_assignments, tiny
from tests.folders import tiny_tokenizer
from tests.grids import pairwise

GROUPS, SIZE, LONGEST, TEMPERATURE = 2, 4, 8, 0.9
PROMPTS = ["A first prompt", "Another"]
SHAPE = {"prompts_per_iteration": GROUPS, "num_generations": SIZE, "max_completion_length": LONGEST}
SCORES = {
    "right": [[0.0, 1.0, None, 0.25], [2.0, -1.0, 0.5, 0.5]],
    "short": [[30.0, 10.0, None, None], [4.0, 4.0, 4.0, 4.0]],
}
WEIGHTS = {"right": 1.0, "short": 0.25}


def right(completions, **kwargs):
    return [score for group in SCORES["right"] for score in group]


def short(completions, **kwargs):
    return [score for group in SCORES["short"] for score in group]


def shifted(model, seed):
    torch.manual_seed(seed)
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return model


def trl_trainer(folder, model_folder, **keys):
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        output_dir=folder,
        per_device_train_batch_size=GROUPS * SIZE,
        num_generations=SIZE,
        max_completion_length=LONGEST,
        temperature=TEMPERATURE,
        num_iterations=2,  # so that it keeps old log-probs
        generation_kwargs={"sequence_bias": [[[2], 4.5]]},  # so that lengths vary
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        reward_weights=list(WEIGHTS.values()),
        **keys,
    )
    dataset = Dataset.from_dict({"prompt": PROMPTS})
    trainer = GRPOTrainer(
        model_folder, [right, short], config, dataset, processing_class=tiny_tokenizer()
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def as_groups(batch, sampler_logprobs):
    episodes = []
    for row in range(GROUPS * SIZE):
        prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()]
        kept = batch["completion_mask"][row].bool()
        ids = torch.cat([prompt, batch["completion_ids"][row][kept]]).numpy()
        sampled = np.arange(len(prompt), len(ids))
        logprobs, versions = sampler_logprobs[row][kept].numpy(), np.zeros(len(sampled))
        episodes.append(Episode([TokenPath(ids, sampled, logprobs, versions)], [], "terminated"))
    task = Task(0, 0, Row("", {}, ""), SIZE, Sampling(LONGEST))
    groups = []
    for index in range(GROUPS):
        own = {name: scores[index] for name, scores in SCORES.items()}
        pairs = zip(own["right"], own["short"], strict=True)
        totals = [None if a is None else a + WEIGHTS["short"] * (b or 0) for a, b in pairs]
        in_group = episodes[index * SIZE :][:SIZE]
        groups.append(Group(task, "", in_group, Scores(totals, own, {}), LONGEST))
    return groups


class Drift(tiny.Recorder):
    """Its step moves the policy to other weights, so that the next one has ratios to clip."""

    def __init__(self, policy, later):
        super().__init__(policy)
        self.policy, self.later = policy, later

    def step(self):
        super().step()
        self.policy.model.load_state_dict(self.later.state_dict())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tests.folders import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("parity"), attention_dropout=0.0)


def in_trls_words(keys):
    mode = keys.get("sampler_correction_mode", "token_truncate")
    theirs = {key: value for key, value in keys.items() if key != "sampler_correction_mode"}
    return theirs | {"vllm_importance_sampling_mode": mode}


def trls_run(folder, tmp_path, keys):
    """Two steps on one batch, the second from other weights. Returns what Cohort needs for them."""
    trainer = trl_trainer(tmp_path, folder, **in_trls_words(keys))
    start = tiny.tiny_model(attention_dropout=0.0)
    later, reference = shifted(start, 1), shifted(start, 2)
    if keys.get("beta"):
        trainer.ref_model.load_state_dict(reference.state_dict())
    torch.manual_seed(0)
    batch = trainer._generate_and_score_completions(
        [{"prompt": p} for p in PROMPTS for _ in range(SIZE)]
    )
    assert len(set(batch["completion_mask"].sum(1).tolist())) > 1

    # TRL corrects for the sampler only with vLLM, though its loss needs no more than this column.
    sampler = batch["old_per_token_logps"] + torch.randn_like(batch["old_per_token_logps"])
    trainer.use_vllm, batch["sampling_per_token_logps"] = True, sampler
    losses, gradients = [], []
    for weights in (start, later):
        trainer.model.load_state_dict(weights.state_dict())
        losses.append(trainer._compute_loss(trainer.model, batch))
        losses[-1].backward()
        gradients.append(tiny.gradient(trainer.model))

    groups, settings = as_groups(batch, sampler), Settings(num_epochs=2, **SHAPE, **keys)
    advantages = AdvantageEstimator(settings, {MAIN: WEIGHTS}, None)(
        [], [*map(GroupSummary.of, groups)]
    )
    ours = (
        learner_assignments.minibatcher(settings.model_copy(update={"lr": 1e-6})),
        groups,
        advantages,
        (start, later, reference),
    )
    logged = trainer._metrics["train"]
    clipped = logged["clip_ratio/region_mean"] or logged["cispo_clip_ratio"]
    return [loss.item() for loss in losses], gradients, clipped, ours


def assert_as_trl(folder, tmp_path, keys, splits=(30,)):
    losses, gradients, clipped, ours = trls_run(folder, tmp_path, keys)
    batcher, groups, advantages, models = ours
    work = learner_assignments.work(batcher, groups, advantages)
    for max_tokens in splits:
        start, later, reference = copy.deepcopy(models)
        policy, frozen = Policy(start, TEMPERATURE), Policy(reference, TEMPERATURE)
        policy.use(FAST)
        frozen.use(FAST)
        optimizer = Drift(policy, later)
        options = {"max_tokens": max_tokens, "grad_clip": None}
        options["reference"] = frozen if keys.get("beta") else None
        report = tiny.run_update(policy, optimizer, work, batcher.objective, **options)

        assert report["loss"] == pytest.approx(sum(losses) / 2, abs=1e-5)
        for actual, expected in zip(optimizer.gradients, gradients, strict=True):
            assert tiny.relative_error(actual, expected) < 1e-5
    # TRL's share is of all tokens. Cohort's leaves out those that have no advantage to train.
    tokens = sum(len(e.paths[0].sampled) for group in groups for e in group.episodes)
    trained = sum(len(sample.trained) for minibatch in work.minibatches for sample in minibatch)
    return report, [share * tokens / trained for share in clipped]


@pytest.mark.parametrize(
    ("loss_type", "level", "scale", "beta"),
    pairwise([*LOSSES], ["token", "sequence"], ["group", "batch", "none"], [0.0, 0.3]),
)
def test_loss_and_gradients_are_trls(folder, tmp_path, loss_type, level, scale, beta):
    keys = {
        "loss_type": loss_type,
        "importance_sampling_level": level,
        "scale_rewards": scale,
        "beta": beta,
        "epsilon": 0.05,
        "epsilon_high": 1.1 if loss_type == "cispo" else 0.08,
    }
    report, clipped = assert_as_trl(folder, tmp_path, keys)
    if loss_type == "sapo":  # Its gate is smooth.
        assert not clipped and "clip_ratio/region_mean" not in report
    elif level == "token":
        assert report["clip_ratio/region_mean"] == pytest.approx(sum(clipped) / 2)
        assert any(clipped)
    else:  # TRL counts sequences here, and Cohort their tokens.
        assert (report["clip_ratio/region_mean"] > 0) == any(clipped)


OPTIONS = [
    *({"sampler_correction_mode": mode} for mode in CORRECTIONS),
    {"off_policy_mask_threshold": 0.05},
    {"entropy_coef": 0.5},
    {"multi_objective_aggregation": "normalize_then_sum"},
]
ALL_AT_ONCE = {key: value for option in OPTIONS for key, value in option.items()}


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
@pytest.mark.parametrize("option", [*OPTIONS, ALL_AT_ONCE | {"beta": 0.3}], ids=str)
def test_each_option_is_trls_under_any_split(folder, tmp_path, loss_type, option):
    report, _ = assert_as_trl(folder, tmp_path, option | {"loss_type": loss_type}, (1, 30, 1000))
    masks = [key for key in option if "mask" in f"{key}{option[key]}"]
    shares = [value for key, value in report.items() if key.endswith("masked_ratio")]
    assert len(shares) == len(masks) and all(0 < share < 1 for share in shares)


@pytest.mark.cluster
def test_the_options_are_trls_on_two_learners(build, folder, tmp_path):
    from tests.runs import weights

    keys = ALL_AT_ONCE | {"loss_type": "grpo"}
    losses, gradients, _, (batcher, groups, advantages, _) = trls_run(folder, tmp_path, keys)
    own = {"temperature": TEMPERATURE, "grad_clip": None, "adam_beta1": 0.0}
    two = build(model_id=folder, num_learners=2, parallelism="fsdp", **own, **SHAPE, **keys)
    assignments = learner_assignments.assignments(batcher, groups, advantages, ranks=2)
    two.learner_group.receive([one._replace(learning_rates=[0.0]) for one in assignments])
    # The samples are another model's, so that the sampler correction has work to do.
    summaries, _ = two.learner_group.update(lambda gaps: None, {}, lambda: None)
    # With beta1 of 0, Adam's first moment is the gradient.
    moments = [t.flatten() for n, t in weights(two, "state").items() if n.startswith("exp_avg/")]
    assert summaries["loss"].total == pytest.approx(losses[0], abs=1e-5)
    assert tiny.relative_error(torch.cat(moments), gradients[0]) < 1e-5
