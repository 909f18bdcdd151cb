"""Settings for the tests and for the examples in docstrings and docs."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import safeops as so

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", "25")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--all-kernels",
        action="store_true",
        help="test every operator fused in all four dtypes, not in float32 and one other",
    )
    parser.addoption("--device", help="test on this device alone, not on the CPU and any GPU")


@pytest.fixture(autouse=True)
def _same_start(doctest_namespace):
    doctest_namespace.update(so=so, torch=torch)
    torch.manual_seed(0)
    with so.set_fusion("off"):
        yield
