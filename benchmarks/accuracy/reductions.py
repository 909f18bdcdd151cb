"""Finds the worst error of each implementation of a reduction, vector operator or loss."""

import math
from dataclasses import replace

import torch

import safeops as so
from tests.accuracy.elementwise import Tally


def measure(spec, dtype):
    """Tallies as for an elementwise operator, from the record's own comparison with mpmath."""
    # With a negative tolerance, every element is reported as a miss.
    record = replace(spec, tolerance=lambda dtype: -1)
    runs = {"plain": (spec.call, "off"), "fused": (spec.call, "on"), "torch": (spec.naive, "off")}
    tallies = {}
    for name, (call, fusion) in runs.items():
        if call is None or (name == "fused" and not spec.fused):
            continue
        try:
            with so.set_fusion(fusion):
                record.call = call
                found = record.misses(dtype, "cpu")
        except NotImplementedError:
            # torch lacks some operators in the half types.
            if name != "torch":
                raise
            continue
        for miss in found:
            k = 0 if miss.what == "value" else 1 + int(miss.what.split()[1])
            is_widened = k == 0 and spec.returns_float32 and name != "torch"
            own = torch.promote_types(dtype, torch.float32) if is_widened else dtype
            tally = tallies.setdefault((name, k), Tally(spec.tolerance(own)))
            tally.finite_inputs += 1
            if math.isfinite(miss.got):
                tally.ulp = tally.raw_ulp = max(tally.ulp, miss.ulp)
            else:
                tally.not_finite += 1
    return tallies
