"""Arguments as people pass them work, and an ambiguous one gets an error that shows the fix."""

import re

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import safeops as so

from .support import MASKED, call, evaluate

X = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1, 1, 0], [1, 0, 1]])
LOGITS, LABELS = X[0], torch.tensor([0, 3, 1])
TAKE_WEIGHTS = {"masked_sum", "masked_mean", "masked_var", "masked_std", "masked_standardize"}


@pytest.mark.parametrize("name", MASKED)
def test_an_attention_mask_and_numpy_dims(name):
    expected = call(name, X, MASK.bool()[..., None].repeat(1, 1, 4), (1, 2))
    for mask in (MASK[..., None], MASK[..., None].to(torch.uint8) * 7):
        for dim in ((np.int64(1), -1), [-1, -2]):
            assert_close(call(name, X, mask, dim), expected)


@pytest.mark.parametrize("name", MASKED)
def test_an_expanded_input(name):
    def results(layout):
        return evaluate(lambda x: call(name, layout(x.expand_as(X)), MASK[..., None], (1, 2)), X[0])

    assert_close(results(lambda x: x), results(torch.Tensor.contiguous))


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_of_lower_rank_shows_the_unsqueeze(name):
    with pytest.raises(ValueError, match=rf"{name}: mask .*mask\.unsqueeze\(-1\)"):
        call(name, X, MASK, 1)


@pytest.mark.parametrize("name", sorted(set(MASKED) - TAKE_WEIGHTS))
def test_a_float_mask_shows_both_conversions(name):
    with pytest.raises(TypeError, match=rf"{name}: .*mask != 0.*mask == 0"):
        call(name, X, MASK[..., None].float(), 1)


def test_numpy_scalars_and_narrow_indices():
    index = torch.tensor([1, 0, 1], dtype=torch.uint8)
    got = so.segment_std(LOGITS, index, np.int32(2), correction=np.int64(1), fill=np.float32(3))
    assert_close(got, torch.stack([torch.full((4,), 3.0), LOGITS[::2].std(0)]))
    got = so.cross_entropy(
        LOGITS, LABELS.int(), ignore_index=np.int64(3), label_smoothing=np.float32(0.5)
    )
    want = torch.nn.functional.cross_entropy(LOGITS, LABELS, ignore_index=3, label_smoothing=0.5)
    assert_close(got, want)


@pytest.mark.parametrize(
    ("bad_call", "error", "text"),
    [
        (lambda: so.safe_var(X, True), TypeError, "safe_var: dim must be an int"),
        (lambda: so.safe_std(X, correction=-1), ValueError, "correction must be at least 0"),
        (lambda: so.safe_softmax(X, 3), IndexError, "safe_softmax: dim must be from -3 to 2"),
        (lambda: so.safe_softmax(X, 0, torch.int64), TypeError, "got torch.int64"),
        (lambda: so.safe_logcumsumexp(X, (0, 1)), TypeError, "dim must be an int"),
        (lambda: so.masked_amax(X, None, fill="0"), TypeError, "masked_amax: fill"),
        (lambda: so.segment_mean(LOGITS, LABELS, 3), ValueError, "below num_segments=3, got 3"),
        (lambda: so.segment_mean(LOGITS, LABELS, -1), ValueError, "num_segments must be at least"),
        (lambda: so.segment_amax(LOGITS, LABELS.float(), 4), TypeError, "index.long()"),
        (lambda: so.segment_std(LOGITS, LABELS, 4, dim=1), ValueError, "must have shape (4,)"),
        (lambda: so.segment_softmax(LOGITS, LABELS[:, None], 4), ValueError, "a 1-D index"),
        (lambda: so.segment_softmax(X[0, 0, 0], LABELS, 4), ValueError, "input[None]"),
        (lambda: so.cross_entropy(X[0, 0, 0], LABELS[0]), ValueError, "got 0-d"),
        (lambda: so.cross_entropy(X, MASK), ValueError, "input.movedim(-1, 1)"),
        (lambda: so.cross_entropy(LOGITS, LABELS[:, None]), ValueError, "target.squeeze(1)"),
        (lambda: so.cross_entropy(LOGITS, LOGITS.long()), ValueError, "target.argmax(1)"),
        (lambda: so.cross_entropy(LOGITS, LABELS.float()), ValueError, "target.long()"),
        (lambda: so.cross_entropy(LOGITS, LABELS + 1), ValueError, "from 0 to 3"),
        (lambda: so.cross_entropy(LOGITS, LABELS - 1), ValueError, "Pass ignore_index=-1"),
        (lambda: so.cross_entropy(LOGITS, LOGITS, ignore_index=0), ValueError, "with mask="),
        (lambda: so.cross_entropy(LOGITS, LABELS, weight=X[0, :, 0]), ValueError, "shape (4,)"),
        (lambda: so.cross_entropy(LOGITS, LABELS, mask=LOGITS > 0), ValueError, "mask.squeeze"),
        (lambda: so.cross_entropy(LOGITS, LABELS, label_smoothing=2), ValueError, "at most 1"),
        (lambda: so.cross_entropy(LOGITS, LABELS, reduction="avg"), ValueError, "got 'avg'"),
        (
            lambda: so.cross_entropy(LOGITS, LABELS, weight=torch.ones(4, requires_grad=True)),
            ValueError,
            "weight.detach()",
        ),
        (lambda: so.softmax_focal_loss(LOGITS, LOGITS), TypeError, "must hold class indices"),
        (lambda: so.softmax_focal_loss(LOGITS, LABELS, gamma=-1), ValueError, "gamma must be"),
        (lambda: so.softmax_kl(LOGITS, X), ValueError, "softmax_kl: target must broadcast"),
    ],
)
def test_a_bad_call_says_what_to_do(bad_call, error, text):
    with pytest.raises(error, match=re.escape(text)):
        bad_call()
