"""Fixtures that run a test for every record, dtype, path and device.

- `spec`: every record, or those that pass the test's `specs` marker.
- `dtype`: the four float types.
- `path`: "plain", "fused" and, for one record of each family, "formulas", which is plain without
  the CPU's shortcuts. It sets fusion itself.
- `device`: the CPU, and CUDA where there is one.

Compiling and exporting take seconds per record. So unless the run is `--exhaustive` or for one
`--operator`, only the core records go through them, and one of each other family is compiled for
its accuracy and edges. The other kernels run op by op.
"""

import contextlib
from unittest import mock

import pytest
import torch

import safeops as so
from safeops._engine.backends import shortcuts
from safeops._engine.fusion import kernels, plans

from .floats import DTYPES
from .gpu.disguise import uncompiled
from .specs import SPECS

# Beside the core records.
FAMILIES = ("safe_logaddexp", "masked_var", "masked_softmax", "safe_normalize", "rotvec_to_matrix")
FAMILIES += ("cross_entropy", "binary_cross_entropy_with_logits", "gaussian_nll_loss")
_COMPILED_FOR_FAMILIES = ("test_within_the_bounds_of_mpmath", "test_value_and_gradient")
_UNCOMPILED_KERNELS, _UNCOMPILED_PLANS = {}, {}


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
    items[:] = [x for x in items if _params(x).get("path") != "formulas" or _stands_for_family(x)]
    if not config.getoption("--exhaustive"):
        items[:] = [item for item in items if not _is_extra_kernel(item)]
    items[:] = [x for x in items if not x.get_closest_marker("sampled") or _is_in_sample(x)]
    items[:] = [x for x in items if not x.get_closest_marker("exhaustive") or _is_thorough(x)]
    if given := config.getoption("--dtype"):
        items[:] = [item for item in items if _dtype_of(item) is getattr(torch, given)]
    if not config.getoption("--device"):
        on_cpu = {item for item in items if _params(item).get("device") == "cpu"}
        items[:] = [x for x in items if not (x in on_cpu and x.get_closest_marker("gpu"))]


def _params(item):
    return getattr(getattr(item, "callspec", None), "params", {})


def _dtype_of(item):
    return _params(item).get("dtype", torch.float32)


def _is_thorough(item):
    return item.config.getoption("--exhaustive") or item.config.getoption("--operator")


def _is_in_sample(item):
    if _is_thorough(item):
        return True
    spec = _params(item).get("spec") if _dtype_of(item) is torch.float32 else None
    named = getattr(item.get_closest_marker("sampled"), "args", ())
    return spec is not None and (spec.id in named if named else spec.core)


def _stands_for_family(item):
    spec = _params(item).get("spec")
    return spec is not None and (spec.core or spec.id in FAMILIES)


def _is_compiled(item):
    is_chosen = item.originalname in _COMPILED_FOR_FAMILIES and _dtype_of(item) is torch.float32
    return _is_in_sample(item) or (is_chosen and _stands_for_family(item))


def _is_extra_kernel(item):
    """Even tracing a kernel is slow, so by default only core records are fused in every dtype."""
    params = _params(item)
    if params.get("path") != "fused" or "spec" not in params or params["spec"].core:
        return False
    if params["spec"].batched and not params["spec"].fused:
        return True  # A factorisation runs the same code on both paths.
    return params["spec"].fused and _dtype_of(item) != torch.float32


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


@pytest.fixture(params=["plain", "fused", "formulas"])
def path(request):
    with contextlib.ExitStack() as stack:
        stack.enter_context(so.set_fusion("on" if request.param == "fused" else "off"))
        on_cpu = _params(request.node).get("device", "cpu") == "cpu"
        if request.param == "fused" and on_cpu and not _is_compiled(request.node):
            stack.enter_context(mock.patch.object(kernels, "_kernels", _UNCOMPILED_KERNELS))
            stack.enter_context(mock.patch.object(plans, "_plans", _UNCOMPILED_PLANS))
            stack.enter_context(uncompiled())
        if request.param == "formulas":
            stack.enter_context(mock.patch.dict(shortcuts.REGISTERED, clear=True))
        yield "plain" if request.param == "formulas" else request.param
