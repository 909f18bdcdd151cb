"""The backend that runs a definition op by op. It takes any tensor, and never declines."""

from typing import Any

from torch import Tensor

from .. import compat, derivatives, rules
from ..passes import Backward, Forward, Saved
from . import user_graph


def forward(job: Forward) -> tuple[Any, Saved]:
    op, call, operands = job.op, job.call, job.operands
    if not job.is_validated:
        rules.assert_valid(op, call, operands)
    if not job.is_ordinary and user_graph.applies_to(operands):
        operands = user_graph.for_forward(operands)
    result, statistics = rules.value(op, call, operands)
    return call.drop_axes(result), Saved(statistics=statistics)


def backward(job: Backward, saved: Saved | None) -> list[Tensor]:
    op, call, operands, statistics = job.op, job.call, job.operands, job.statistics
    differentiable, grad = compat.is_differentiated(), call.restore_axes(job.grad)
    if not (job.is_ordinary or differentiable or call.group):
        grads = job.grad if op.results > 1 else (job.grad,)
        if user_graph.applies_to((*grads, *operands)):
            operands, statistics = user_graph.for_backward(op, call, grads[0], operands, statistics)
    return derivatives.gradients(
        op, call, job.wanted, grad, operands, statistics, differentiable=differentiable
    )
