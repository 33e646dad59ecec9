"""Tiny random models, and seeded samples for them. Needs only torch and transformers."""

from dataclasses import replace

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.update import plain_passes
from learner.core import metrics
from learner.core.batch_to_device import to_device
from learner.core.metric_accumulator import MetricAccumulator
from learner.core.micro_batch_runner import MicroBatchRunner
from learner.core.objective.losses import Objective
from learner.core.oom_backoff import OomBackoff
from learner.core.samples import Sample
from learner.core.update import Update

VOCABULARY = 600
WINDOW = 8

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # large enough that a wrong mask or position shows
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": False}
FOUR_EXPERTS = {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 32}
SHARED_EXPERT = {**FOUR_EXPERTS, "shared_expert_intermediate_size": 32}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
SHORT_CONVOLUTION = {
    "layer_types": ["conv", "full_attention"],
    "num_attention_heads": 2,
    "conv_dim": 64,
    "block_dim": 64,
}
ARCHITECTURES = {
    "llama": {"attention_dropout": 0.5},
    "qwen3": {},
    "gemma3_text": WINDOWED,
    "mistral": {"sliding_window": WINDOW},
    "qwen3_moe": FOUR_EXPERTS,
    "gpt2": {"num_attention_heads": 2},
    "gemma2": {**WINDOWED, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5},
    "granite": {"logits_scaling": 4.0, "num_attention_heads": 2},
    "phi": {"num_attention_heads": 2},  # its head has a bias
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "lfm2": SHORT_CONVOLUTION,
    "granitemoehybrid": {
        **EXPERTS,
        "layer_types": ["mamba", "attention"],
        "num_attention_heads": 2,
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
        "mamba_n_heads": 4,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "logits_scaling": 2.0,
    },
    "nemotron_h": {
        **EXPERTS,
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "moe", "attention", "mlp"],
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
    },
    "gpt_oss": {**WINDOWED, **EXPERTS, "num_local_experts": 4},
    "llama4_text": {
        "num_experts_per_tok": 1,
        "num_local_experts": 4,
        "intermediate_size_mlp": 96,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 32,
        "floor_scale": WINDOW,
        "attn_scale": 0.5,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "sliding_window": WINDOW,
        "layer_types": WINDOWED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 64,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 16,
        "final_logit_softcapping": 4.0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "hyperclovax": {"logits_scaling": 3.0},  # multiplies where Granite divides
    "phimoe": {**EXPERTS, "num_local_experts": 4, "sliding_window": 20},  # a window in the mask
    "qwen2_moe": {**WINDOWED, **SHARED_EXPERT, "use_sliding_window": True},  # likewise
    "lfm2_moe": {**SHORT_CONVOLUTION, **FOUR_EXPERTS, "num_dense_layers": 1},
    "falcon_h1": {
        "mamba_d_ssm": 64,
        "mamba_n_heads": 2,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "lm_head_multiplier": 0.5,
    },
    "bloom": {"num_attention_heads": 2},
}


def tiny_model(architecture="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    settings = COMMON | ARCHITECTURES[architecture] | overrides
    config = AutoConfig.for_model(architecture, **settings)
    # Only eager attention applies Gemma 2's cap.
    attention = "eager" if architecture == "gemma2" else None
    return telling(AutoModelForCausalLM.from_config(config, attn_implementation=attention))


def telling(model):
    """Slows the decays and randomises the biases, whose initial values would hide faults."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-4, -2)
        elif name.endswith(("sinks", "conv1d.bias", "proj_bias")):
            parameter.data.normal_(0, 1 if name.endswith("sinks") else 0.1)
    return model.eval()


def sample(ids, first=1, advantage=0.0, weight=0.0, **fields):
    """A sample that trains every token from index `first`."""
    blank = Sample.untrained(np.array(ids, dtype=np.int64), first)
    columns = {"advantages": blank.advantages + advantage, "weights": blank.weights + weight}
    return replace(blank, **{"fresh": ~blank.fresh} | columns | fields)


def weighed(samples, loss, limit):
    """Gives the samples the loss's weights, as episodes of one path each."""
    weights = loss.token_weights([len(s.trained) for s in samples], [limit] * len(samples))
    return [
        replace(s, weights=np.full(len(s.trained), w))
        for s, w in zip(samples, weights, strict=True)
    ]


def run_update(
    policy, optimizer, work, objective=None, reference=None, *, max_tokens, teacher=None, **others
):
    """Runs the update without RLlib, and returns its metrics."""
    accumulator, objective = MetricAccumulator(), objective or Objective()
    passes = plain_passes(policy, objective, accumulator)._replace(
        reference=reference, teacher=teacher
    )
    runner = MicroBatchRunner(policy, passes, accumulator, OomBackoff(max_tokens))
    Update(runner, optimizer, **others).run(work)
    return metrics.report(accumulator.summaries(), len(work.learning_rates))


def random_samples(seed, groups=3, size=4, longest=30, vocabulary=VOCABULARY):
    """Groups under one system prompt. Completions share turns, repeat and contain one another."""
    rng = np.random.default_rng(seed)

    def tokens(low, high):
        return rng.integers(0, vocabulary, rng.integers(low, high)).tolist()

    system, samples = tokens(0, 12), []
    for group in range(groups):
        prompt = system + tokens(WINDOW + 1, longest)
        completions = []
        for _ in range(size):
            earlier = completions[rng.integers(len(completions))] if completions else []
            stem = earlier[: rng.integers(len(earlier) + 1)]
            completions.append(stem + tokens(0 if stem else 1, rng.choice([2, longest])))
            fields = {"group": group, "advantage": rng.normal(), "weight": 0.01}
            samples.append(sample(prompt + completions[-1], len(prompt), **fields))
    return samples


def own_logprobs(model, ids, trained, temperature=1.0):
    """The oracle: one sequence through the model's own forward pass."""
    ids = torch.as_tensor(np.array(ids), dtype=torch.int64, device=model.device)
    trained = torch.as_tensor(np.array(trained), dtype=torch.int64, device=model.device)
    logits = model(input_ids=ids[None]).logits[0].float() / temperature
    return logits.log_softmax(-1)[trained - 1, ids[trained]]


def assert_matches(policy, model, samples, tolerance=1e-4):
    temperature = policy.transform.temperature
    expected = torch.cat([own_logprobs(model, s.ids, s.trained, temperature) for s in samples])
    actual = policy(to_device(policy.packer.pack(samples, policy.device), policy.device)).logprobs
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    actual.backward(upstream)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0)
    assert relative_error(gradient(policy), gradient(model)) < tolerance


def gradient(model):
    """All of a model's gradients as one vector, leaving them cleared."""
    flat = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return flat


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


class Recorder(torch.optim.Optimizer):
    """Keeps the gradient of each step instead of taking it, since Adam would hide its scale."""

    def __init__(self, module):
        super().__init__([p for p in module.parameters() if p.requires_grad], {})
        self.gradients = []

    def step(self):
        grads = [p.grad for p in self.param_groups[0]["params"] if p.grad is not None]
        whole = [g.full_tensor() if hasattr(g, "full_tensor") else g for g in grads]
        self.gradients.append(torch.cat([g.flatten() for g in whole]))
