"""Our loss and gradients against the installed TRL's, on one model and one batch."""

import copy
from itertools import product

import numpy as np
import pytest
import torch
from datasets import Dataset

from env_runners.prompts.row import Row
from env_runners.records import Episode, Group, Sampling, Task, TokenPath
from learner.core.losses import LOSSES
from learner.core.policy import FAST, Policy
from learner.plan.recipe import Recipe
from learner.settings.validation import Settings
from rewards.records import Scores
from tests import tiny
from tests.folders import tiny_tokenizer

GROUPS, SIZE, LONGEST, TEMPERATURE = 2, 4, 8, 0.9
PROMPTS = ["A first prompt", "Another"]
REWARDS = [[0.0, 1.0, None, 0.25], [2.0, -1.0, 0.5, 0.5]]


def rewarded(completions, **kwargs):
    return [reward for group in REWARDS for reward in group]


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
        **keys,
    )
    dataset = Dataset.from_dict({"prompt": PROMPTS})
    trainer = GRPOTrainer(
        model_folder, rewarded, config, dataset, processing_class=tiny_tokenizer()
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
    return [
        Group(task, "", episodes[index * SIZE :][:SIZE], Scores(rewards, {}, {}), LONGEST)
        for index, rewards in enumerate(REWARDS)
    ]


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


@pytest.mark.parametrize(
    ("loss_type", "level", "scale", "beta"),
    list(product(LOSSES, ["token", "sequence"], ["group", "batch", "none"], [0.0, 0.3])),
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
    trainer = trl_trainer(tmp_path, folder, vllm_importance_sampling_mode="token_truncate", **keys)
    start = tiny.tiny_model(attention_dropout=0.0)
    later, reference = shifted(start, 1), shifted(start, 2)
    if beta:
        trainer.ref_model.load_state_dict(reference.state_dict())
    torch.manual_seed(0)
    batch = trainer._generate_and_score_completions(
        [{"prompt": p} for p in PROMPTS for _ in range(SIZE)]
    )
    assert len(set(batch["completion_mask"].sum(1).tolist())) > 1

    # TRL corrects for the sampler only with vLLM, though its loss needs no more than this column.
    sampler = batch["old_per_token_logps"] + torch.randn_like(batch["old_per_token_logps"])
    trainer.use_vllm, batch["sampling_per_token_logps"] = True, sampler
    expected_losses, expected_gradients = [], []
    for weights in (start, later):
        trainer.model.load_state_dict(weights.state_dict())
        expected_losses.append(trainer._compute_loss(trainer.model, batch))
        expected_losses[-1].backward()
        expected_gradients.append(tiny.gradient(trainer.model))

    shape = {
        "prompts_per_iteration": GROUPS,
        "num_generations": SIZE,
        "max_completion_length": LONGEST,
    }
    recipe = Recipe.of(Settings(num_epochs=2, **shape, **keys), iterations=1)
    (work,) = recipe.work(as_groups(batch, sampler), recipe.advantages(REWARDS), 0, ranks=1)
    policy, frozen = Policy(start, TEMPERATURE), Policy(reference, TEMPERATURE)
    policy.use(FAST)
    frozen.use(FAST)
    optimizer = Drift(policy, later)
    options = {"max_tokens": 30, "grad_clip": None, "reference": frozen if beta else None}
    report = tiny.run_update(policy, optimizer, work, recipe.objective, **options)

    assert report["loss"] == pytest.approx(sum(expected_losses).item() / 2, abs=1e-5)
    for actual, expected in zip(optimizer.gradients, expected_gradients, strict=True):
        assert tiny.relative_error(actual, expected) < 1e-5
    assert report.get("clip_ratio/region_mean", 1) > 0 or level == "sequence"
