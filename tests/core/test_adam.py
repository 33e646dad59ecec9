import copy

import pytest
import torch

from learner.core.optim.adam import Adam, entries
from tests import tiny


def model_on(device):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(70, 90), torch.nn.Linear(90, 3)).to(device)


def take_steps(model, optimizer, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        for group in optimizer.param_groups:
            group["lr"] = 1e-2
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("eight_bit", [False, True])
def test_its_steps_are_the_librarys_own(device, eight_bit, monkeypatch):
    monkeypatch.setattr("learner.core.optim.adam.PIECE_ON_A_CPU", 1024)
    stock = pytest.importorskip("bitsandbytes").optim.AdamW8bit if eight_bit else torch.optim.AdamW
    ours, theirs = model_on(device), model_on(device)
    groups = [
        {"params": [layer.weight for layer in theirs], "weight_decay": 0.1},
        {"params": [layer.bias for layer in theirs], "weight_decay": 0.0},
    ]
    actual = take_steps(ours, Adam(ours, (0.8, 0.9), 0.1, eight_bit), range(5))
    torch.testing.assert_close(
        actual, take_steps(theirs, stock(groups, betas=(0.8, 0.9)), range(5))
    )


@pytest.mark.parametrize(("saved", "loaded"), [(True, True), (True, False), (False, True)])
def test_8_bit_state_is_stored_in_fp32_and_goes_back_as_it_was(device, saved, loaded):
    pytest.importorskip("bitsandbytes")
    first = Adam(model := model_on(device), eight_bit=saved)
    start = take_steps(model, first, range(3))
    second = Adam(twin := copy.deepcopy(model), eight_bit=loaded)
    for theirs, ours in zip(model.parameters(), twin.parameters(), strict=True):
        for kind, values in entries(first.copy(theirs)):
            assert values.dtype == torch.float32
            second.load(ours, kind, values)
    assert second.state[twin[0].weight]["exp_avg"].itemsize == (1 if loaded else 4)
    changes = (take_steps(*pair, range(3, 6)) - start for pair in ((twin, second), (model, first)))
    assert tiny.relative_error(*changes) < (1e-5 if saved == loaded else 0.05)
