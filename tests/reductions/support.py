"""The masked operators beside plain references, and random layouts to try them on."""

import math
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

import safeops as so

LOWEST = torch.finfo(torch.float64).min


def _unless_fewer(count, function):
    return lambda x: function(x) if len(x) >= count else x.sum() * 0


def _standardize(x):
    return (x - x.mean()) / x.std(correction=0) if len(x) > 1 else x * 0


#: What each operator does to the kept elements of one row, in plain torch.
REDUCTIONS = {
    "masked_sum": torch.sum,
    "masked_mean": _unless_fewer(1, torch.mean),
    "masked_amax": _unless_fewer(1, torch.amax),
    "masked_amin": _unless_fewer(1, torch.amin),
    "masked_var": _unless_fewer(2, torch.var),
    "masked_std": _unless_fewer(2, torch.std),
    "masked_logsumexp": lambda x: x.logsumexp(0) if len(x) else x.sum() + LOWEST,
    "softmax_entropy": lambda x: torch.special.entr(x.softmax(0)).sum(),
}
#: Likewise for those that keep the shape, with their value at masked-out elements.
MAPS = {
    "masked_softmax": (lambda x: x.softmax(0), 0),
    "masked_log_softmax": (lambda x: x.log_softmax(0), LOWEST),
    "masked_standardize": (_standardize, 0),
}
MASKED = [*REDUCTIONS, *MAPS]


def call(name, x, mask, dim):
    if name == "softmax_entropy":
        return so.softmax_entropy(x, dim, mask=mask)
    return getattr(so, name)(x, mask, dim)


def evaluate(function, *inputs):
    """The value, and the gradients of a fixed, uneven weighting of it."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = function(*inputs)
    grad = torch.arange(value.numel()).cos().reshape(value.shape).to(value)
    return value.detach(), *torch.autograd.grad(value, inputs, grad, materialize_grads=True)


def row_by_row(name, x, mask, dim):
    """The reference: plain torch on each row's kept elements."""
    axes = range(x.ndim) if dim is None else np.atleast_1d(dim).tolist()
    axes, last = tuple(axes), tuple(range(-len(axes), 0))
    moved, kept = x.movedim(axes, last), mask.expand_as(x).movedim(axes, last)
    outer = moved.shape[: x.ndim - len(axes)]
    rows = zip(moved.reshape(math.prod(outer), -1), kept.reshape(math.prod(outer), -1), strict=True)
    if name in REDUCTIONS:
        return torch.stack([REDUCTIONS[name](row[keep]) for row, keep in rows]).reshape(outer)
    function, fill = MAPS[name]
    results = [
        torch.full_like(row, fill).masked_scatter(keep, function(row[keep])) for row, keep in rows
    ]
    return torch.stack(results).reshape(moved.shape).movedim(last, axes)


class Layout(NamedTuple):
    x: torch.Tensor
    mask: torch.Tensor
    dim: int | tuple[int, ...] | None


@st.composite
def layouts(draw):
    """float64 values in any memory order, a mask that broadcasts to them, and a `dim`."""
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    rank = len(shape)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    order = draw(st.permutations(range(rank)))
    gapped = torch.randn(*[shape[i] for i in order], 2, generator=generator, dtype=torch.float64)
    x = gapped[..., 0] if draw(st.booleans()) else gapped[..., 0].contiguous()
    mask_shape = [draw(st.sampled_from([size, size, 1])) for size in shape]
    mask_shape = draw(st.sampled_from([mask_shape] * 5 + [[]]))
    axes = st.lists(st.integers(0, rank - 1), min_size=1, unique=True)
    axes = [axis - rank * draw(st.booleans()) for axis in draw(axes)]
    return Layout(
        3 * x.permute(np.argsort(order).tolist()),
        torch.rand(mask_shape, generator=generator) < 0.7,
        draw(st.sampled_from([axes[0], tuple(axes), None])),
    )
