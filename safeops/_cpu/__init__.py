"""Shortcuts for the plain path on the CPU. Importing this registers them; nothing needs them."""

from . import (  # noqa: F401
    binary,
    boxes,
    cholesky,
    classification,
    distances,
    elementary,
    extremes,
    likelihoods,
    logistic,
    pairwise,
    regression,
    rotations,
    segments,
    softmax,
    variances,
    vectors,
)
