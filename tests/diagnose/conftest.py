import pytest
import torch


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def distributions_check_their_arguments(monkeypatch):
    """The first `torch.compile` in a process turns this off."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
