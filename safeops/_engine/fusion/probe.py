"""Compares a new GPU kernel with the plain formulas, since its GPU may be an untested one.

This looks for arithmetic that is broken, not for last bits.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import derivatives, dtypes, rules
from ..definition import Operator, statistics_of
from ..rules import promote
from ..trees import tree_leaves
from .layout import Extent, Form
from .request import Request
from .tiling import ALIGNMENT, Bucket

# Their mean is far from 0, so that a long sum of them doesn't cancel.
_MODERATE = (0.5, 0.0, 1.0, 2.75, -1.0, 0.125, 6.0, 0.0, 0.875, -0.375, 1.5)
_TOLERANCE = 2.0**-10


class ProbeError(Exception):
    pass


def compare(
    op: Operator,
    request: Request,
    run: Callable[[list[Any]], Sequence[Tensor]],
    results: Sequence[Form],
    real: Sequence[Any],
) -> None:
    """Raises unless they agree. Masks, indices and options come from the `real` arguments."""
    forms = request.tensor_forms
    call, options = request.call, list(real[len(forms) :])
    # In a reduction, an extreme element would hide the others, or cancel with them.
    is_pointwise = not call.dims and (
        not request.wanted or all(Extent.ONE not in form.extents for form in results)
    )
    sizes = _small_sizes(request.buckets, 256 if is_pointwise else 2 * ALIGNMENT)
    binned = list(sizes)
    if call.segments is not None:
        binned[call.dims[0]] = options[-1] = 3

    for hard in (is_pointwise,) if is_pointwise else (False, True):
        arguments = []
        for position, (form, x) in enumerate(zip(forms, real, strict=False)):
            small = _empty(form, binned if form.binned else sizes, x)
            is_input = position < len(op.arguments)
            if is_input or (request.wanted and position == len(forms) - 1):
                _fill(small, position, _values(form.dtype, hard and is_input, is_pointwise))
            elif position < len(forms) - len(request.incoming):
                corner = _corner(x, small.shape)
                # Class 0 and group 0 are there however small the probe is.
                _store(small, corner.clamp_max(0) if x.dtype is torch.int64 else corner)
            arguments.append(small)
        expected = _expect(op, request, [*arguments, *options])
        for got, want in zip(run([*arguments, *options]), expected, strict=False):
            _check(op.name, got.reshape(want.shape), want, is_pointwise)


def _expect(op: Operator, request: Request, arguments: list[Any]) -> list[Tensor]:
    """The plain results. For a backward kernel, this also fills in the statistics."""
    op, call, operands, incoming = request.unpack(op, arguments)
    call = call._replace(group=None)
    if not request.wanted:
        return [rules.value(op, call, operands)[0]]
    statistics = statistics_of(op, call, promote(call, operands))
    for place, statistic in zip(incoming, tree_leaves(statistics), strict=False):
        place.copy_(statistic)
    return derivatives.gradients(op, call, request.wanted, incoming[-1], operands, statistics)


def _small_sizes(buckets: Sequence[Bucket], innermost: int) -> list[int]:
    """Sizes that the kernel serves."""
    sizes = [max(3, bucket.least) for bucket in buckets]
    if sizes:
        rounded = math.ceil(max(sizes[-1], innermost) / ALIGNMENT) * ALIGNMENT
        sizes[-1] = min(rounded, buckets[-1].most)
    return sizes


def _corner(x: Tensor, shape: Sequence[int]) -> Tensor:
    """x cut down to `shape`, or repeated up to it."""
    places = [torch.arange(n, device=x.device) % own for n, own in zip(shape, x.shape, strict=True)]
    return x[torch.meshgrid(places, indexing="ij")] if places else x


def _empty(form: Form, sizes: Sequence[int], like: Tensor) -> Tensor:
    geometry = form.geometry(sizes, lambda step: step + ALIGNMENT)
    return torch.empty_strided(*geometry, dtype=like.dtype, device=like.device)


def _values(dtype: torch.dtype, hard: bool, is_pointwise: bool) -> Sequence[float]:
    if not hard:
        return _MODERATE
    if not is_pointwise:
        return (*_MODERATE, -math.inf, *_MODERATE, *_MODERATE, *_MODERATE, math.nan, 0.25)
    tiny, largest = dtypes.SMALLEST_NORMAL[dtype], dtypes.LARGEST[dtype]
    return (*_MODERATE, tiny / 4, tiny**0.25, 30.0, -30.0, largest, math.inf, -math.inf, math.nan)


def _fill(x: Tensor, position: int, values: Sequence[float]) -> None:
    """Each argument runs through the values at a pace of its own, so that many pairs occur."""
    places = torch.arange(x.numel(), device=x.device)
    places = (places + position * (1 + places // len(values))) % len(values)
    _store(x, torch.tensor(values, dtype=x.dtype, device=x.device)[places].view(x.shape))


def _store(x: Tensor, values: Tensor) -> None:
    """`copy_` into a tensor that may be expanded."""
    distinct = tuple(slice(None if step else 1) for step in x.stride())
    x[distinct].copy_(values[distinct])


def _check(name: str, got: Tensor, want: Tensor, is_pointwise: bool) -> None:
    tolerance = max(_TOLERANCE, 4 * torch.finfo(want.dtype).eps)
    floor = 16 * dtypes.SMALLEST[want.dtype]
    got, want = got.double(), want.double()
    if not is_pointwise:
        # A fill may be as large as the dtype allows.
        size = want.abs().nan_to_num(0)
        floor = tolerance * max(1.0, size.where(size < 6e4, 0).max().item())
    wrong = ~torch.isclose(got, want, rtol=tolerance, atol=floor, equal_nan=True)
    if wrong.any():
        raise ProbeError(
            f"the kernel of {name} gave {got[wrong][0].item()} where the unfused call gives "
            f"{want[wrong][0].item()}"
        )
