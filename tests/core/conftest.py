import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    if request.param != "cpu":
        torch.compiler.reset()  # A run has one model, and these tests together have dozens.
    return torch.device(request.param)
