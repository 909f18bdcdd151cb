"""What release 0.1.0 pickled still loads and runs. A pickle names a function by its module."""

import pickle
from pathlib import Path

import pytest
import torch

import safeops as so

STORED = pickle.loads((Path(__file__).with_name("pickles") / "0.1.0.pickle").read_bytes())
# On a torch that can't fuse, `so.set_fusion` is replaced while a test runs.
EXPORTS = dict(vars(so))


@pytest.mark.parametrize("name", STORED["public"])
def test_a_public_name(name):
    assert STORED["public"][name] is EXPORTS[name]


@pytest.mark.parametrize("name", STORED["modules"])
def test_a_module(name):
    stored, fresh = STORED["modules"][name], getattr(so.nn, name)()
    x = torch.rand(4, 3)
    target = x.argmin(1) if name in ("CrossEntropyLoss", "SoftmaxFocalLoss") else x.flip(0)
    assert repr(stored) == repr(fresh)
    assert torch.equal(stored(x, target), fresh(x, target))


def test_a_report_and_an_event():
    report, event = STORED["report"], STORED["event"]
    assert (report.ok, report.op, str(report)) == (False, "sqrt", STORED["printed"])
    assert str(event).startswith("safe_sqrt at train.py")
