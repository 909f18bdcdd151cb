"""What the losses with one term per element share: masks, sizes and errors."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import safeops as so

from ..floats import assert_identical
from ..vectors.support import assert_agree, assert_relative, evaluate, rand

TERMWISE = {
    "mse_loss": so.mse_loss,
    "l1_loss": so.l1_loss,
    "huber_loss": partial(so.huber_loss, delta=0.25),
    "logcosh_loss": so.logcosh_loss,
    "sqrt_diff_loss": so.sqrt_diff_loss,
    "binary_cross_entropy_with_logits": so.binary_cross_entropy_with_logits,
    "binary_cross_entropy_with_logits-weights": partial(
        so.binary_cross_entropy_with_logits, weight=torch.tensor(2), pos_weight=torch.tensor(3)
    ),
    "sigmoid_focal_loss": partial(so.sigmoid_focal_loss, alpha=0.25),
    "kl_div": so.kl_div,
    "kl_div-log_target": partial(so.kl_div, log_target=True),
    "binary_cross_entropy": so.binary_cross_entropy,
    "poisson_nll_loss": so.poisson_nll_loss,
    "gaussian_nll_loss": partial(so.gaussian_nll_loss, log_var=-0.5),
}
LOSSES = TERMWISE | {"rmse_loss": so.rmse_loss, "dice_loss": so.dice_loss}
termwise = pytest.mark.parametrize("loss", TERMWISE.values(), ids=TERMWISE)
every_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


@st.composite
def batches(draw, kinds=(torch.bool, torch.int64, torch.float64)):
    """A permuted input, and a target and a mask that broadcast to it."""
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    torch.manual_seed(draw(st.integers(0, 99)))
    x = rand(*shape).permute(draw(st.permutations(range(len(shape)))))
    y, mask = (rand(*(draw(st.sampled_from([size, 1])) for size in x.shape)) for _ in range(2))
    return x, y, (4 * mask - 1).relu().to(draw(st.sampled_from(kinds)))


@every_loss
@given(batch=batches((torch.bool, torch.int64)))
def test_a_mask_selects(loss, device, batch):
    x, y, mask = (t.to(device) for t in batch)
    keep = mask.bool().expand_as(x)
    selected = lambda x, y: loss(x[keep], y.expand_as(x)[keep])  # noqa: E731
    assert_agree(partial(loss, mask=mask), selected, x, y)


@termwise
@given(batch=batches((torch.float64,)))
def test_a_weight_multiplies_a_term_and_its_share_of_the_denominator(loss, device, batch):
    x, y, weights = (t.to(device) for t in batch)
    total = weights.expand_as(x).sum().item() or 1
    for reduction, finish in [
        ("none", torch.clone),
        ("sum", torch.sum),
        ("mean", lambda t: t.sum() / total),
    ]:
        assert_agree(
            partial(loss, mask=weights, reduction=reduction),
            lambda x, y, finish=finish: finish(loss(x, y, reduction="none") * weights),
            x,
            y,
        )


@every_loss
@given(batch=batches(), junk=st.sampled_from([torch.nan, torch.inf, -torch.inf]))
def test_what_is_masked_out_changes_no_bit(loss, dtype, device, batch, junk):
    x, y, mask = (t.to(device) for t in batch)
    inputs = [t.expand_as(x).to(dtype).contiguous() for t in (x, y)]
    mask = mask.to(dtype) if mask.is_floating_point() else mask
    clean = evaluate(partial(loss, mask=mask), *inputs)
    spoiled = [t.masked_fill(mask == 0, junk) for t in inputs]
    assert_identical(evaluate(partial(loss, mask=mask), *spoiled), clean)


def test_batchmean_counts_the_samples_that_are_kept(device):
    x, y = rand(2, 4, 3, device=device)
    keep = torch.tensor([True, False, True, True], device=device)
    loss = partial(so.kl_div, reduction="batchmean")
    assert_agree(partial(loss, mask=keep[:, None]), lambda x, y: loss(x[keep], y[keep]), x, y)


def test_a_masked_out_dice_region_has_loss_0(device):
    x, y = rand(2, 2, 3, device=device)
    mask = torch.tensor([[True], [False]], device=device)
    half = lambda x, y: so.dice_loss(x[0], y[0]) / 2  # noqa: E731
    assert_agree(partial(so.dice_loss, dim=1, mask=mask), half, x, y)


@every_loss
@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)], ids=str)
def test_a_mean_of_nothing_is_0(loss, shape, dtype, device):
    x = torch.empty(shape, dtype=dtype, device=device)
    for mask in (None, x, x > 0):
        assert_identical(evaluate(partial(loss, mask=mask), x, x), (x.new_zeros(()), x, x))
    x = x.new_full((2, 3), torch.nan)
    results = evaluate(partial(loss, mask=torch.tensor(False)), x, x)
    assert not any(result.any() for result in results)


@every_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_ten_million_terms(loss, dtype, device):
    x, y = torch.tensor([0.75, 0.25], dtype=dtype, device=device)
    options = {"smooth": 0} if loss is so.dice_loss else {}
    mask = torch.ones(1, dtype=torch.bool, device=device)
    value = loss(x.expand(10**7), y, mask=mask, **options)
    assert value.dtype == dtype
    assert_relative(value, loss(x.double(), y.double(), **options))


@pytest.mark.parametrize("name", [name for name in LOSSES if "-" not in name])
def test_an_ambiguous_call_shows_the_fix(name):
    loss, x = LOSSES[name], torch.rand(2, 3, 4)
    with pytest.raises(ValueError, match=rf"^{name}: target .* got \(5,\).*input.squeeze\(-1\)"):
        loss(torch.rand(5, 1), torch.rand(5))
    with pytest.raises(ValueError, match=rf"^{name}: mask .*Pass mask.unsqueeze\(-1\)"):
        loss(x, x, mask=x[..., 0] > 0)
    with pytest.raises(TypeError, match=rf"^{name}: group must be a process group"):
        loss(x, x, group=0)
    with pytest.raises(TypeError, match="positional"):
        loss(x, x, None)


X = torch.rand(2, 3)
BCE = partial(so.binary_cross_entropy_with_logits, X, X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: so.mse_loss(X, X, reduction="batchmean"), ValueError, r"one of .*'batchmean'"),
        (lambda: so.mse_loss(X, X, reduction="sum", group=0), ValueError, r"group needs"),
        (lambda: so.rmse_loss(X, X, reduction="sum"), TypeError, r"reduction"),
        (lambda: so.huber_loss(X, X, delta=0), ValueError, r"delta must be above 0"),
        (lambda: BCE(weight=X[:, 0]), ValueError, r": weight must broadcast .* got \(2,\).*view"),
        (lambda: BCE(pos_weight=X[None]), ValueError, r"pos_weight must broadcast"),
        (lambda: BCE(pos_weight=2.0), TypeError, r"pos_weight must be a tensor.*as_tensor"),
        (lambda: BCE(weight=X.to("meta")), ValueError, r"one device"),
        (lambda: so.sigmoid_focal_loss(X, X, alpha=-1), ValueError, r"from 0 to 1.*Pass None"),
        (lambda: so.sigmoid_focal_loss(X, X, gamma=-1), ValueError, r"gamma must be at least 0"),
        (lambda: so.kl_div(X, X, reduction="avg"), ValueError, r"one of .*'batchmean'.*got 'avg'"),
        (lambda: so.kl_div(X, X, log_target=1), TypeError, r"log_target must be True or False"),
        (lambda: so.dice_loss(X, X, smooth=-1), ValueError, r"smooth must be at least 0"),
        (lambda: so.dice_loss(X, X, dim=2), IndexError, r"^dice_loss: dim must be from -2 to 1"),
    ],
)
def test_a_wrong_call(call, error, message):
    with pytest.raises(error, match=message):
        call()
