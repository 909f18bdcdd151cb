"""Has safeops take CPU tensors for a GPU's, so that what it does there is tested without one."""

import collections
import contextlib
from unittest import mock

from safeops._engine import check, fusion
from safeops._engine.backends import shortcuts
from safeops._engine.fusion import kernels, plans, policy


@contextlib.contextmanager
def as_gpu(device="cpu"):
    """No value is looked at, and kernels are made for a GPU, starting with none."""
    with (
        mock.patch.object(fusion, "GPU_TYPES", (device,)),
        mock.patch.object(shortcuts, "accepts", lambda *_: False),
        mock.patch.object(check, "can_read", lambda _: False),
        mock.patch.multiple(kernels, _kernels={}, _told=set(), _hopeless=set()),
        mock.patch.object(policy, "_calls", collections.Counter()),
        mock.patch.object(plans, "_plans", {}),
    ):
        yield


@contextlib.contextmanager
def uncompiled():
    """A kernel's graph runs op by op, which checks all but Inductor in a fraction of the time."""
    from safeops._engine.fusion import cache, inductor

    def run_the_graph(session, module, examples):
        results = [node.meta["val"] for node in module.graph.output_node().args[0]]
        return lambda arguments: [x.clone() for x in module(*arguments)], results, None, ()

    with (
        mock.patch.object(inductor.Session, "compile", run_the_graph),
        mock.patch.object(cache, "load_or_build", lambda op, request, build: build()),
    ):
        yield
