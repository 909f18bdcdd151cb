"""The backend that launches compiled kernels. No other code calls into `fusion.plans`."""

from torch import Tensor

from .. import fusion
from ..fusion.plans import plan_for
from ..passes import Backward, Forward, Saved


def forward(job: Forward) -> tuple[Tensor, Saved] | None:
    """Declines if fusion is off for the device, or if the call has no working kernel."""
    if not (job.is_ordinary and fusion.covers(job.operands[0])):
        return None
    plan, group = plan_for(job.op, job.call, job.operands), job.call.group
    if not (plan and (outputs := plan.forward([*job.operands], group))):
        return None
    # Should this rank's backward kernel fail, computing the statistics again would start
    # collectives that the other ranks don't join.
    statistics = None if group is None else plan.statistics(outputs)
    return outputs[0], Saved(plan, plan.backward_inputs(outputs), statistics)


def backward(job: Backward, saved: Saved | None) -> list[Tensor] | None:
    """Only follows a fused forward pass."""
    if saved is None or not job.is_ordinary:
        return None
    return saved.plan.backward(job, saved.tensors)
