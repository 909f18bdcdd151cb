"""Turns a definition into a torch operator. These names are what a definition is written with.

A call goes from `entry` through `promotion` and `function` to the backend that `passes` chooses.
"""

# ruff: noqa: F401
from .backends.splitting import Splittable
from .call import Call
from .definition import Elementwise, Operator, S, Tensors, WithStatistics, X
from .derivatives import CustomDerivatives
from .dtypes import LARGEST, SMALLEST, SMALLEST_NORMAL, cast
from .entry import public, run, run_masked
