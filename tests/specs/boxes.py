import math
from dataclasses import dataclass
from math import inf

import mpmath as mp
import numpy as np
import torch
from hypothesis import strategies as st

import safeops as so

from ..floats import largest, random_floats, special_values
from .record import Edge, Wrong, moved
from .row_record import RowSpec

BOX, DIAGONAL = [0.0, 0, 2, 1], math.sqrt(5)


def random_boxes(count, generator):
    """Some pairs of them meet and some don't."""
    draws = torch.rand(2, count, 2, generator=generator, dtype=torch.float64)
    corners = 3 * draws[0] - 1.5
    return torch.cat([corners, corners + 1 + 1.5 * draws[1]], 1)


@dataclass(kw_only=True, eq=False)
class BoxSpec(RowSpec):
    """A shape stands for as many boxes as hold its elements. The targets are an extra."""

    shape = (4, 4)

    def ordinary(self, dtype=torch.float32, device="cpu", shape=None, seed=0):
        count = math.ceil(math.prod(self.shape if shape is None else shape) / 4)
        generator = torch.Generator().manual_seed(seed)
        return [moved([random_boxes(count, generator)], dtype, device) for _ in range(2)]

    def extreme(self, dtype, device):
        generator, values = torch.Generator().manual_seed(0), special_values(dtype)
        special = values[torch.randint(len(values), (2, 500, 4), generator=generator)]
        random = random_floats((2, 500, 4), dtype, generator)
        yield [moved([x], dtype, device) for x in torch.cat([special, random, special[[0, 0]]], 1)]

    def misses(self, dtype, device):
        found = []
        for seed, scale in enumerate(self.scales(dtype)):
            inputs, extras = ([x * scale] for (x,) in self.ordinary(dtype, device, seed=seed))
            with mp.workdps(120 + int(2 * abs(mp.log10(scale)))):
                found += self.value_misses(self.call(*inputs, *extras), inputs, extras)
                found += self._gradient_misses(inputs, extras)
        return found

    def check_against_scipy(self, data, device):
        (a,), (b,) = self.ordinary(torch.float64, device, seed=data.draw(st.integers(0, 2**31)))
        scale = 2.0 ** data.draw(st.integers(-1000, 1000))
        want = self.scipy(a.cpu().numpy(), b.cpu().numpy())
        assert math.isclose(self.call(a * scale, b * scale), want, abs_tol=16 * 2.0**-52)


def textbook_giou(a, b, xp=np):
    """For NumPy arrays, also of mpmath numbers, or with `xp=torch` for tensors."""

    def area(low, high):
        sides = xp.where(high > low, high - low, 0)
        return sides[..., 0] * sides[..., 1]

    lows, highs = (a[..., :2], b[..., :2]), (a[..., 2:], b[..., 2:])
    common = area(xp.maximum(*lows), xp.minimum(*highs))
    union = area(lows[0], highs[0]) + area(lows[1], highs[1]) - common
    hull = area(xp.minimum(*lows), xp.maximum(*highs))
    return 1 - common / union + (hull - union) / hull


def _written_out(a, b, eps):
    """As detection libraries write it, on single coordinates."""
    (x1, y1, x2, y2), (u1, v1, u2, v2) = a.unbind(-1), b.unbind(-1)
    common = (x2.minimum(u2) - x1.maximum(u1)).relu() * (y2.minimum(v2) - y1.maximum(v1)).relu()
    union = (x2 - x1) * (y2 - y1) + (u2 - u1) * (v2 - v1) - common
    hull = (x2.maximum(u2) - x1.minimum(u1)) * (y2.maximum(v2) - y1.minimum(v1))
    return (1 - common / (union + eps) + (hull - union) / (hull + eps)).mean()


def _edges(dtype):
    back, point = [slope / DIAGONAL for slope in (0.5, 0.5, -0.5, -0.5)], [1.0, 1, 1, 1]
    return [
        # Inverted along both axes, about the target's centre.
        Edge(([[3, 2.5, -1, -1.5]] * 2,), 1 + 8 / DIAGONAL, (back,), ([BOX] * 2,)),
        Edge(([[1, 0.5, 1, 0.5]] * 2,), 1, (back,), ([BOX] * 2,)),
        Edge(([point] * 2,), 0, (0,), ([point] * 2,)),
    ]


def _wrong(dtype):
    far = largest(dtype) / 2
    return [
        Wrong(([[far, far, -far, -far], [inf, 2, -inf, -1]],), [1, 1, -1, -1], ([BOX] * 2,)),
        Wrong(([[-9, -9, 9, 9]] * 2,), [-1, -1, 1, 1], ([BOX] * 2,)),
    ]


SPECS = [
    BoxSpec(
        name="box_iou_loss",
        call=so.box_iou_loss,
        ranges=((-1.5, 4),),
        scipy=lambda a, b: textbook_giou(a, b).mean(),
        exact=lambda a, b: textbook_giou(a, b).mean(),
        inside=lambda a, b: a[..., :2] < a[..., 2:],
        cancels=True,
        edges=_edges,
        wrong=_wrong,
        naive=lambda a, b: _written_out(a, b, 0),
        idiom=lambda a, b: _written_out(a, b, 1e-7),
    )
]
