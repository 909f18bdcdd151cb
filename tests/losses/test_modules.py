"""The modules of `safeops.nn`: their options, their state, and pickles from earlier releases."""

import copy
import inspect
from pathlib import Path

import pytest
import torch

import safeops as so

from ..floats import assert_identical

WEIGHT = torch.tensor([0.5, 1.0, 2.0])
# name: (function, options other than the defaults)
MODULES = {
    "BCELoss": (so.binary_cross_entropy, {"weight": WEIGHT, "reduction": "sum"}),
    "BCEWithLogitsLoss": (
        so.binary_cross_entropy_with_logits,
        {"weight": WEIGHT, "pos_weight": WEIGHT + 1},
    ),
    "BoxIoULoss": (so.box_iou_loss, {"kind": "ciou"}),
    "CrossEntropyLoss": (
        so.cross_entropy,
        {"weight": WEIGHT, "ignore_index": 1, "label_smoothing": 0.1},
    ),
    "DiceLoss": (so.dice_loss, {"dim": (1,), "smooth": 0.5}),
    "GaussianNLLLoss": (so.gaussian_nll_loss, {"full": True}),
    "HuberLoss": (so.huber_loss, {"delta": 0.125}),
    "KLDivLoss": (so.kl_div, {"reduction": "batchmean", "log_target": True}),
    "L1Loss": (so.l1_loss, {"reduction": "none"}),
    "LogCoshLoss": (so.logcosh_loss, {"reduction": "sum"}),
    "MSELoss": (so.mse_loss, {"reduction": "sum"}),
    "NegativeBinomialNLLLoss": (so.negative_binomial_nll_loss, {"reduction": "sum"}),
    "PoissonNLLLoss": (so.poisson_nll_loss, {"reduction": "sum"}),
    "RMSELoss": (so.rmse_loss, {}),
    "SigmoidFocalLoss": (so.sigmoid_focal_loss, {"alpha": 0.25, "gamma": 1.5}),
    "SoftmaxFocalLoss": (
        so.softmax_focal_loss,
        {"weight": WEIGHT, "gamma": 1.5, "ignore_index": 1},
    ),
    "SqrtDiffLoss": (so.sqrt_diff_loss, {"quartic": 10, "max_slope": 5}),
}
BY_KEYWORD = {
    "GaussianNLLLoss": {"log_var": -WEIGHT},
    "NegativeBinomialNLLLoss": {"log_shape": WEIGHT},
}
# Each holds `{name: module}` for the options above. Add one for a new module; never rewrite one.
STORED = sorted(Path(__file__).with_name("pickles").glob("*.pt"))
every_module = pytest.mark.parametrize("name", MODULES)
in_torch = pytest.mark.parametrize(
    "name", [name for name in MODULES if hasattr(torch.nn, name) and name not in BY_KEYWORD]
)


def make(name, library=so):
    return getattr(library.nn, name)(**copy.deepcopy(MODULES[name][1]))


def batch(name):
    x, y = torch.rand(2, 4, 4 if name == "BoxIoULoss" else 3)
    if name in ("CrossEntropyLoss", "SoftmaxFocalLoss"):
        y = torch.tensor([0, 1, 2, 0])
    return x, y


def assert_is_its_function(module, name):
    (function, options), (x, y) = MODULES[name], batch(name)
    mask = torch.rand(y.shape[:-1] if name == "BoxIoULoss" else y.shape)
    tensors = {"mask": mask, **BY_KEYWORD.get(name, {})}
    assert_identical(module(x, y, **tensors), function(x, y, **tensors, **options))


def test_every_loss_has_a_module():
    assert set(so.nn.__all__) == set(MODULES)
    losses = {
        name
        for name in so.__all__
        if "reduction" in (getattr(inspect.unwrap(getattr(so, name)), "__kwdefaults__", None) or ())
    }
    assert losses | {"rmse_loss"} == {function.__name__ for function, _ in MODULES.values()}


@every_module
def test_a_module_is_its_function(name):
    assert_is_its_function(make(name), name)
    assert_is_its_function(copy.deepcopy(make(name)), name)
    defaults = {k: v.default for k, v in inspect.signature(getattr(so.nn, name)).parameters.items()}
    assert defaults | {"mask": None} == inspect.unwrap(MODULES[name][0]).__kwdefaults__


@in_torch
def test_it_stands_in_for_torchs(name):
    ours, theirs = make(name), make(name, torch)
    for buffer in theirs.buffers():
        buffer += 1
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    x, y = batch(name)
    torch.testing.assert_close(ours(x, y), theirs(x, y))

    signatures = (inspect.signature(type(module)).parameters.values() for module in (ours, theirs))
    for own, other in zip(*signatures, strict=False):
        assert own.kind is own.KEYWORD_ONLY or own.name == other.name


def test_buffers_follow_the_module():
    module = make("BCEWithLogitsLoss").to("meta", torch.float64)
    assert [(b.device.type, b.dtype) for b in module.buffers()] == [("meta", torch.float64)] * 2
    assert not list(module.parameters())
    assert not so.nn.CrossEntropyLoss().state_dict()


def test_an_option_may_be_changed():
    module = so.nn.CrossEntropyLoss()
    for option, value in MODULES["CrossEntropyLoss"][1].items():
        setattr(module, option, value)
    assert_is_its_function(module, "CrossEntropyLoss")
    assert repr(module) == "CrossEntropyLoss(ignore_index=1, reduction='mean', label_smoothing=0.1)"


def test_stored_pickles_and_state_dicts_load():
    stored = {}
    for path in STORED:
        with torch.serialization.safe_globals([getattr(so.nn, name) for name in MODULES]):
            stored |= torch.load(path)
    assert set(stored) == set(MODULES)
    for name, module in stored.items():
        assert_is_its_function(module, name)
        make(name).load_state_dict(module.state_dict())


@pytest.mark.parametrize("name", ["BCEWithLogitsLoss", "KLDivLoss", "DiceLoss"])
def test_a_module_compiles(name):
    torch.compiler.reset()
    x, y = batch(name)
    traced = torch.compile(make(name), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(traced(x, y), make(name)(x, y))


@every_module
def test_making_one_is_no_event(name):
    with so.watch() as log:
        make(name)
    assert not log.events


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: so.nn.MSELoss(reduction="batchmean"), ValueError, r"reduction must be one of"),
        (lambda: so.nn.MSELoss("sum"), TypeError, r"positional"),
        (lambda: so.nn.HuberLoss("sum", -1), ValueError, r"delta must be above 0"),
        (lambda: so.nn.CrossEntropyLoss([1.0, 2.0]), TypeError, r"weight must be a tensor"),
        (lambda: so.nn.CrossEntropyLoss(label_smoothing=2), ValueError, r"label_smoothing must"),
        (lambda: so.nn.SoftmaxFocalLoss(gamma=-1), ValueError, r"gamma must be at least 0"),
        (lambda: so.nn.DiceLoss(dim=True), TypeError, r"dim must be an int"),
        (lambda: so.nn.RMSELoss(group="all"), TypeError, r"must be a process group"),
    ],
)
def test_a_bad_option_fails_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call()
