"""Fixtures that run a test for every record, dtype, path and device.

- `spec`: every record, or those that pass the test's `specs` marker.
- `dtype`: the four float types.
- `path`: "plain" and "fused"; it sets fusion itself.
- `device`: the CPU, and CUDA where there is one.
"""

import pytest
import torch

import safeops as so

from .floats import DTYPES
from .specs import SPECS


def pytest_generate_tests(metafunc):
    if "spec" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("specs")
        chosen = [spec for spec in SPECS if marker is None or marker.kwargs["where"](spec)]
        if name := metafunc.config.getoption("--operator"):
            chosen = [spec for spec in chosen if spec.name == name]
        # A record's tests share a worker, which then loads its kernels once.
        params = [pytest.param(s, id=s.id, marks=pytest.mark.xdist_group(s.id)) for s in chosen]
        metafunc.parametrize("spec", params)
    if "device" in metafunc.fixturenames:
        given = metafunc.config.getoption("--device")
        devices = [given] if given else ["cpu", *["cuda"] * torch.cuda.is_available()]
        metafunc.parametrize("device", devices)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, or --device cpu for a rehearsal")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--operator"):
        items[:] = [item for item in items if _params(item).get("spec") in SPECS]
    if not config.getoption("--all-kernels"):
        items[:] = [item for item in items if not _is_extra_kernel(item)]
    if given := config.getoption("--dtype"):
        items[:] = [item for item in items if _dtype_of(item) is getattr(torch, given)]
    if not config.getoption("--device"):
        on_cpu = {item for item in items if _params(item).get("device") == "cpu"}
        items[:] = [x for x in items if not (x in on_cpu and x.get_closest_marker("gpu"))]


def _params(item):
    return getattr(getattr(item, "callspec", None), "params", {})


def _dtype_of(item):
    return _params(item).get("dtype", torch.float32)


def _is_extra_kernel(item):
    """Each kernel compiles for over a second, so by default only core records get every dtype."""
    params = _params(item)
    if params.get("path") != "fused" or "spec" not in params or params["spec"].core:
        return False
    return params["spec"].fused and _dtype_of(item) != torch.float32


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


@pytest.fixture(params=["plain", "fused"])
def path(request):
    with so.set_fusion("on" if request.param == "fused" else "off"):
        yield request.param
