import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from learner.core.batch_to_device import to_device

CPU, META = torch.device("cpu"), torch.device("meta")


class Tagged(torch.Tensor):
    pass


def nested_obs():
    return {
        "text": "a string",
        "names": np.array(["x", "y"]),
        "pair": (
            torch.ones(2, dtype=torch.bfloat16),
            {"pixels": torch.ones(3).as_subclass(Tagged)},
        ),
        "ids": np.arange(3, dtype=np.int32),
        "nothing": None,
    }


def test_a_batch_in_place_is_not_copied_or_inspected():
    # Were obs inspected, the numpy array or the tensor elsewhere would cause a move.
    batch = {"obs": (nested_obs(), torch.ones(1, device=META)), "rewards": torch.zeros(2)}
    assert to_device(batch, CPU) is batch


def test_numpy_rewards_move_the_whole_batch(device):
    obs = nested_obs()
    moved = to_device({"obs": obs, "rewards": np.zeros(2, np.float32)}, device)
    tensors = [moved["rewards"], moved["obs"]["ids"], moved["obs"]["pair"][0]]
    assert [t.dtype for t in tensors] == [torch.float32, torch.int32, torch.bfloat16]
    pixels = moved["obs"]["pair"][1]["pixels"]
    assert type(pixels) is Tagged
    assert {t.device for t in [*tensors, pixels]} == {device}
    assert all(moved["obs"][key] is obs[key] for key in ("text", "names", "nothing"))


def test_rewards_on_another_device_move_the_whole_batch(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda own: own)  # which needs a driver
    cuda = torch.device("cuda:0")
    with FakeTensorMode():
        moved = to_device({"obs": ({"x": torch.ones(2)}, "text"), "rewards": torch.zeros(2)}, cuda)
        assert moved["rewards"].device == moved["obs"][0]["x"].device == cuda
