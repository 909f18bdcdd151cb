"""Has safeops take CPU tensors for a GPU's, so that what it does there is tested without one."""

import contextlib
from unittest import mock

from safeops._engine import check, fusion, shortcuts
from safeops._engine.fusion import kernels, plans


@contextlib.contextmanager
def as_gpu(device="cpu"):
    """No value is looked at, and kernels are made for a GPU, starting with none."""
    with (
        mock.patch.object(fusion, "GPU_TYPES", (device,)),
        mock.patch.object(shortcuts, "apply_to", lambda *_: False),
        mock.patch.object(check, "can_look_at", lambda _: False),
        mock.patch.multiple(kernels, _kernels={}, _told=set()),
        mock.patch.object(plans, "_plans", {}),
    ):
        yield


@contextlib.contextmanager
def uncompiled():
    """A kernel's graph runs op by op, which checks all but Inductor in a fraction of the time."""
    from safeops._engine.fusion import inductor

    def run_the_graph(session, module, examples):
        results = [node.meta["val"] for node in module.graph.output_node().args[0]]
        return lambda arguments: [x.clone() for x in module(*arguments)], results

    with mock.patch.object(inductor.Session, "compile", run_the_graph):
        yield
