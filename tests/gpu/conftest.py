import contextlib

import pytest

from safeops._engine.compat import CAN_FUSE

from .disguise import as_gpu, uncompiled


@pytest.fixture
def gpu(device):
    """A real GPU, or else the CPU in disguise, whose kernels' graphs run op by op."""
    if not CAN_FUSE:
        pytest.skip("this torch is too old to fuse")
    with contextlib.ExitStack() as stack:
        stack.enter_context(as_gpu(device))
        if device == "cpu":
            stack.enter_context(uncompiled())
        yield device
