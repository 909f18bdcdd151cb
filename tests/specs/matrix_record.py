"""The record of a matrix or rotation operator, and how it is held to its oracles."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ..floats import is_half, random_floats, special_values, to_mp
from ..matrices.errors import error, second_derivatives, truth_at
from .record import Miss, Spec, moved
from .row_record import BOUND


def each_item(function):
    """`function` of one item, for a batch of them."""
    return lambda *batches: np.stack([function(*items) for items in zip(*batches, strict=True)])


@dataclass(kw_only=True, eq=False)
class MatrixSpec(Spec):
    """An input is a batch of items, and of a shape that is asked for only the first size counts.

    Errors are in ULP of an item's largest element, times its condition.
    """

    #: For each input, (count, NumPy generator) -> a batch of ordinary items.
    ranges: tuple
    #: `exact` for one item.
    exact_item: Callable
    exact: Callable = None
    #: dtype -> named `Hard` items.
    hard: Callable
    #: A Hypothesis strategy for a float64 `Hard`.
    drawn: object
    #: The condition of any finite item.
    condition: Callable = lambda *items: 1
    #: The size below which the error of such an item's value counts as absolute.
    floor: float = 0
    #: Whether the result's columns are known only up to their signs.
    has_free_signs: bool = False
    tolerance: Callable = lambda dtype: 1 if is_half(dtype) else BOUND

    shape = (3, 5)
    batched = True

    def __post_init__(self):
        self.exact = self.exact or each_item(self.exact_item)

    def ordinary(self, dtype=torch.float32, device="cpu", shape=None, seed=0):
        count, generator = (shape or self.shape)[0], np.random.default_rng(seed)
        inputs = [torch.tensor(draw(max(count, 1), generator))[:count] for draw in self.ranges]
        return moved([x.contiguous() for x in inputs], dtype, device), ()

    def extreme(self, dtype, device):
        generator, values = torch.Generator().manual_seed(0), special_values(dtype)

        def pick(shape):
            return values[torch.randint(len(values), shape, generator=generator)]

        draws = (
            lambda x: pick(x.shape),
            lambda x: pick((len(x), *[1] * (x.ndim - 1))).expand(x.shape).contiguous(),
            lambda x: pick((len(x), *[1] * (x.ndim - 1))) * (x / x.abs().max()),
            lambda x: random_floats(x.shape, dtype, generator),
        )
        ordinary = self.ordinary(dtype, shape=(200,))[0]
        for draw in draws:
            yield moved((self.admitted(draw(x).to(dtype)) for x in ordinary), dtype, device), ()

    def signs(self, got, exact):
        if not self.has_free_signs:
            return torch.ones(())
        return (got.detach().cpu().double() * torch.tensor(exact.astype(float))).sum(-2).sign()

    def misses(self, dtype, device):
        found = []
        for name, hard in self.hard(dtype).items():
            for what, got, exact, ulp in self.errors(hard, dtype, device):
                if ulp > self.tolerance(dtype):
                    worst = got.double().abs().max().item()
                    found.append(Miss(what, name, worst, float(np.max(abs(exact))), ulp))
        return found

    def errors(self, hard, dtype, device="cpu"):
        """For the value and each gradient: its name, what came out, the truth and the error."""
        items = moved(map(torch.tensor, hard.inputs), dtype, device)
        truth = truth_at(self.exact_item, items)
        # A batch, so that every test runs the same kernel.
        inputs = [torch.stack([x, x]) for x in items]
        try:
            value = self.evaluate(inputs)[0][0]
        except torch.linalg.LinAlgError:
            yield "value", torch.tensor(torch.nan), truth.value, np.inf
            return
        signs = self.signs(value, truth.value)
        value = value * signs.to(value)
        yield "value", value, truth.value, error(value, truth.value, hard.condition, hard.floor)
        # A larger float16 gradient may overflow on purpose.
        info = torch.finfo(dtype)
        ends = () if dtype is torch.float16 else (info.tiny * 2.0**12, 1 / info.tiny)
        for size in (1, *ends):
            gradients = self.evaluate(inputs, grad=(truth.grad * signs).double() * size)[1]
            for wrt, (got, exact) in enumerate(zip(gradients, truth.gradients, strict=True)):
                ulp = error(got[0], exact * size, hard.condition)
                yield f"gradient of {size:.0e} by {wrt}", got[0], exact, ulp

    def second_errors(self, dtype):
        """For each hard item whose second derivatives fit the dtype, their error."""
        for name, hard in self.hard(dtype).items():
            inputs = moved(map(torch.tensor, hard.inputs), dtype, "cpu")
            if any(not 1e-25 < x.abs().max() < 1e25 for x in inputs if x.any()):
                continue
            truth = truth_at(self.exact_item, inputs)
            signs = self.signs(self.call(*inputs), truth.value).to(dtype)
            found = second_derivatives(lambda *xs, s=signs: self.call(*xs) * s, inputs, truth)
            floor = max(np.max(abs(x)) for x in truth.bends)
            pairs = zip(found, truth.bends, strict=True)
            yield name, max(error(got, exact, hard.condition, floor) for got, exact in pairs)

    def value_misses(self, got, inputs, extras):
        """Any finite item may come, even one that mpmath has no single answer for. So this holds
        `got` to the operator itself, which `misses` holds to mpmath.
        """
        found = []
        for mine, want, *items in zip(got, self.call(*inputs), *inputs, strict=True):
            if (ulp := error(mine, to_mp(want), self.condition(*items), self.floor)) > BOUND:
                found.append(Miss("value", items, mine, want, ulp))
        return found

    def check_against_scipy(self, data, device):
        hard = data.draw(self.drawn)
        inputs = [np.stack([x, x]) for x in hard.inputs]
        got = self.call(*moved(map(torch.tensor, inputs), torch.float64, device))[0].cpu()
        want = np.asarray(self.scipy(*inputs)[0])
        # SciPy's own error is as large as ours.
        limit = 2 * BOUND * len(hard.inputs[0])
        assert error(got * self.signs(got, want), want, hard.condition, hard.floor) <= limit
