"""The record of a loss whose inputs don't share a scale, such as a mean and a log-variance."""

from dataclasses import dataclass

import mpmath as mp
import numpy as np

from .row_record import RowSpec


def mean_of(term):
    return lambda *operands: np.vectorize(term, [object])(*operands).mean()


@dataclass(kw_only=True, eq=False)
class LikelihoodSpec(RowSpec):
    """Single terms over the whole range are tested in `tests/losses/test_terms.py`."""

    #: Sets of factors for the ordinary inputs, with one for each.
    factors: tuple

    def misses(self, dtype, device):
        found = []
        for seed, factors in enumerate(self.factors):
            inputs, extras = self.ordinary(dtype, device, (2, 4), seed)
            inputs = [x * factor for x, factor in zip(inputs, factors, strict=True)]
            with mp.workdps(130):
                found += self.value_misses(self.call(*inputs, *extras), inputs, extras)
                found += self._gradient_misses(inputs, extras)
        return found
