"""Finds the worst error of each implementation of an elementwise operator."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import special

import safeops as so

from ..floats import is_half
from . import points
from .oracles import Mpmath, oracle_for

#: The implementations that are held to their bounds.
OURS = ("plain", "fused", "torch.func", "reference")
#: The float64 reference may be this many float32 ULP from mpmath.
REFERENCE_BOUND = 0.05
# An error in ULP can overflow float64.
_HUGE = 1e300


@dataclass
class Tally:
    """What is known so far about one result, the value or a gradient, of one implementation."""

    bound: float
    #: The worst error, scaled down where a 1 ULP change of the inputs causes more than `bound`.
    ulp: float = 0.0
    at: tuple = ()
    raw_ulp: float = 0.0
    #: Results of finite inputs that are not finite.
    not_finite: int = 0
    #: NaN inputs that give a number, and infinite ones whose gradient is not finite.
    broken_rules: int = 0
    finite_inputs: int = 0

    def is_met(self):
        return self.ulp <= self.bound and not self.not_finite and not self.broken_rules

    def add_errors(self, error, inputs, play):
        """`play` is costly, so it is asked only where an error could be the worst."""
        low, high = (end.item() for end in error.aminmax())
        assert not math.isnan(low), "the oracle gave NaN inside the domain"
        if max(-low, high) > _HUGE:
            low, high, error = 0, _HUGE, error.clamp_(-_HUGE, _HUGE)
        self.raw_ulp = max(self.raw_ulp, -low, high)
        if max(-low, high) <= self.ulp:
            return
        error, size = error.abs_(), 16
        while count := int((error > self.ulp).sum()):
            if size >= count:
                index = (error > self.ulp).nonzero().flatten()
            else:
                index = error.topk(size, sorted=False).indices
            chosen = [x[index] for x in inputs]
            scaled = error[index] / (play(chosen) / self.bound).clamp_(1, _HUGE)
            if scaled.max() > self.ulp:
                self.ulp, self.at = scaled.max().item(), [x[scaled.argmax()].item() for x in chosen]
            error[index], size = 0, size * 16


def implementations(spec, dtype):
    """By name, functions from the inputs to the value and then the gradients."""

    def by_autograd(call, fusion="off"):
        record = replace(spec, call=call)

        def run(inputs):
            with so.set_fusion(fusion):
                value, gradients = record.evaluate(inputs)
            return value, *gradients

        return run

    def by_transform(inputs):
        # This takes the formulas without their CPU shortcut, as an accelerator does.
        value, pull_back = torch.func.vjp(spec.call, *inputs)
        return value, *pull_back(torch.ones_like(value))

    def by_scipy(inputs):
        return (torch.from_numpy(spec.scipy(*(x.numpy() for x in inputs))),)

    found = {"plain": by_autograd(spec.call), "fused": by_autograd(spec.call, "on")}
    found["torch.func"] = by_transform
    for name, call in (("torch", spec.naive), ("epsilon", spec.epsilon)):
        if call and _supports(replace(spec, call=call), dtype):
            found[name] = by_autograd(call)
    if not is_half(dtype) and any(spec.scipy is function for function in vars(special).values()):
        found["scipy"] = by_scipy
    return found


def _supports(peer, dtype):
    """torch lacks some functions, or their gradients, in the half types."""
    try:
        peer.evaluate(peer.ordinary(dtype)[0])
    except RuntimeError:  # torch lacks the function in this dtype
        return False
    return True


def measure(spec, dtype, runs, batches, oracle=None):
    """A Tally for each (name in `runs`, 0 for the value or 1 + the position of an input)."""
    oracle = oracle or oracle_for(spec, dtype)
    bounds = (1, 1) if is_half(dtype) else (spec.value_ulp, spec.gradient_ulp)
    tallies = {}
    for batch in batches:
        finite = _all_finite(batch)
        inside = spec.is_inside(batch) if finite is None else spec.is_inside(batch) & finite
        count = np.count_nonzero(inside.numpy())
        chosen = slice(None) if count == len(inside) else inside.nonzero().flatten()
        inputs = [x[chosen] for x in batch]
        truths = oracle(inputs) if count else None
        for name, run in runs.items():
            results = run(batch)
            for k, got in enumerate(results):
                tally = tallies.setdefault((name, k), Tally(bounds[k > 0]))
                tally.finite_inputs += len(got) if finite is None else int(finite.sum())
                if finite is not None:
                    tally.broken_rules += _count_broken_rules(spec, batch, results, k)
                not_finite = _count_not_finite(got if finite is None else got[finite])
                tally.not_finite += not_finite
                if count:
                    error = truths[k].error(got[chosen])
                    if not_finite:
                        error.nan_to_num_(0, 0, 0)
                    tally.add_errors(error, inputs, lambda at, k=k: oracle.play(at, k))
    return tallies


def measure_reference(spec, per_batch=100):
    """The float64 reference against mpmath, in float32 ULP, on inputs like those it judges."""
    generator = torch.Generator().manual_seed(0)
    parts = []
    for batch in points.batches(spec, torch.float32, count=4096, stride=2**20 + 7):
        index = torch.randint(len(batch[0]), (per_batch,), generator=generator)
        parts.append([x[index] for x in batch])
    batch = [torch.cat(column) for column in zip(*parts, strict=True)]
    keep = spec.is_inside(batch) & torch.stack(batch).isfinite().all(0)
    largest = torch.finfo(torch.float32).max

    def run(inputs):
        return [x.clamp(-largest, largest) for x in spec.reference(*(x.double() for x in inputs))]

    sample = [[x[keep] for x in batch]]
    tallies = measure(spec, torch.float32, {"reference": run}, sample, Mpmath(spec))
    return {key: replace(tally, bound=REFERENCE_BOUND) for key, tally in tallies.items()}


def _all_finite(batch):
    """Where all inputs are finite, or None if that is everywhere."""
    if not any(map(_count_not_finite, batch)):
        return None
    return torch.stack(batch).isfinite().all(0)


def _count_not_finite(x):
    # Arithmetic is many times faster than `isfinite`, and x - x is 0 or NaN.
    if math.isfinite(x.sum()):
        return 0
    zeros = x - x
    return int(zeros.nan_to_num_(1).sum(dtype=torch.float64)) if zeros.sum().isnan() else 0


def _count_broken_rules(spec, batch, results, k):
    stacked = torch.stack(batch)
    given_nan, gave_nan = stacked.isnan().any(0), results[0].isnan()
    if k:
        infinite = stacked.isinf().any(0) & ~given_nan & ~gave_nan
        return int((infinite & ~results[k].isfinite()).sum())
    # A NaN counts as used if a number in its place would be inside the domain.
    ranges = zip(batch, spec.ranges, strict=True)
    used = spec.is_inside([x.where(~x.isnan(), high) for x, (_, high) in ranges])
    return int((given_nan & used & ~gave_nan).sum())
