import copy
import pickle

import pytest
import torch

from env_runners.models import families
from learner.core.forward.compiling import KernelError
from learner.core.forward.policy import PLAIN, ComputePath, Policy
from learner.core.forward.startup_probe import choose_path
from tests import tiny

PADDED = ComputePath(tree=False, tiled_head=True)


def test_a_head_of_an_unknown_kind_keeps_whole_logits(device):
    model = tiny.tiny_model().to(device)
    model.register_forward_hook(lambda *call: call[2].__class__(logits=call[2].logits * 3))
    policy = Policy(copy.deepcopy(model))
    assert "whole logits" in choose_path(policy)
    assert policy.path == PLAIN
    tiny.assert_matches(policy, model, tiny.random_samples(0))


def test_a_window_that_only_the_mask_knows_of_is_not_overlooked(monkeypatch):
    monkeypatch.delitem(families.FAMILIES, "phimoe")
    assert "sliding window" in choose_path(Policy(tiny.tiny_model("phimoe")))


def policy_whose_attention_gets(change):
    """`change` maps its keyword arguments, but only on the tree."""

    def hook(module, args, kwargs):
        return args, change(kwargs) if "prefix_tree" in kwargs else kwargs

    model = tiny.tiny_model()
    model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    return Policy(model)


def raising(error):
    def change(kwargs):
        raise error

    return change


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda own: own | {"prefix_tree": None}, "don't pass their arguments on"),
        (lambda own: own | {"attention_mask": torch.zeros(1)}, "attention biases"),
        (lambda own: own | {"hidden_states": own["hidden_states"].flip(1)}, "came out"),
    ],
)
def test_a_known_obstacle_or_a_mismatch_takes_padded_batches_and_says_why(change, reason):
    policy = policy_whose_attention_gets(change)
    assert reason in choose_path(policy)
    assert policy.path == PADDED


@pytest.mark.parametrize("error", [KeyError("a bug"), NotImplementedError("a bug")], ids=repr)
def test_any_other_error_surfaces_with_a_remedy_that_works(error):
    policy = policy_whose_attention_gets(raising(error))
    with pytest.raises(KernelError, match=r"a bug.*\nSet share_prefixes: false") as caught:
        choose_path(policy)
    assert caught.value.__cause__ is error
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert choose_path(policy, share=False) is None
    assert policy.path == PADDED


def test_running_out_of_memory_is_not_blamed_on_the_tree():
    with pytest.raises(torch.OutOfMemoryError):
        choose_path(policy_whose_attention_gets(raising(torch.OutOfMemoryError())))
