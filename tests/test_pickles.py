"""What each release pickled still loads and runs. A pickle names a function by its module."""

import pickle
from pathlib import Path

import pytest
import torch

import safeops as so

# On a torch that can't fuse, `so.set_fusion` is replaced while a test runs.
EXPORTS = {name: getattr(so, name) for name in so.__all__}
FILES = sorted(Path(__file__).with_name("pickles").glob("*.pickle"))


@pytest.fixture(params=FILES, ids=lambda file: file.stem)
def stored(request):
    return pickle.loads(request.param.read_bytes())


def test_the_public_names(stored):
    assert stored["public"] == {name: EXPORTS[name] for name in stored["public"]}


def test_the_modules(stored):
    x = torch.rand(4, 4)
    extras = {"GaussianNLLLoss": {"log_var": x}, "NegativeBinomialNLLLoss": {"log_shape": x}}
    for name, module in stored["modules"].items():
        fresh, more = getattr(so.nn, name)(), extras.get(name, {})
        target = x.argmin(1) if name in ("CrossEntropyLoss", "SoftmaxFocalLoss") else x.flip(0)
        assert repr(module) == repr(fresh)
        assert torch.equal(module(x, target, **more), fresh(x, target, **more)), name


def test_a_report_and_an_event(stored):
    report, event = stored["report"], stored["event"]
    assert (report.ok, report.op, str(report)) == (False, "sqrt", stored["printed"])
    assert str(event).startswith("safe_sqrt at train.py")
