"""What the tests of the losses share."""

import pytest

# Even tracing a kernel takes seconds, so the fused path is left to an exhaustive run.
both_paths = pytest.mark.parametrize(
    "path", ["plain", pytest.param("fused", marks=pytest.mark.sampled)], indirect=True
)
