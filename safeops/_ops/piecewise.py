"""A choice between two formulas in plain torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._engine import check, public


def piecewise(
    condition: Tensor,
    if_true: Callable[..., Tensor | float],
    if_false: Callable[..., Tensor | float],
    *operands: Tensor | float,
) -> Tensor:
    """``torch.where(condition, if_true(*operands), if_false(*operands))``, with safe gradients.

    ``torch.where`` sends a gradient of 0 into the branch that it did not choose, and 0 times that
    branch's infinite or NaN slope is NaN. Here the unchosen branch adds nothing to any derivative
    with respect to an operand.

    >>> x = torch.tensor([0.0, 2.0], requires_grad=True)
    >>> torch.autograd.grad(torch.where(x > 0, torch.log(x), -x).sum(), x)
    (tensor([   nan, 0.5000]),)
    >>> torch.autograd.grad(so.piecewise(x > 0, torch.log, torch.neg, x).sum(), x)
    (tensor([-1.0000,  0.5000]),)

    Args:
        condition: A bool tensor, which broadcasts with the operands.
        if_true: An elementwise function of the operands, for where the condition holds.
        if_false: Likewise, for where it doesn't.
        operands: What both functions are called with. Tensors that a function takes from its
            enclosing scope instead are not protected.

    Edges:
        Each element has the value and the derivatives of its chosen branch.
    """
    for name, function in (("if_true", if_true), ("if_false", if_false)):
        if not callable(function):
            raise TypeError(
                f"piecewise: {name} must be a function of the operands, got "
                f"{check.describe(function)}. Pass lambda x: ... and then x, since a branch that "
                "has already been computed can't be protected."
            )
    # By index, since `torch.fx` can't unpack.
    copies, places = _copies(condition, *operands), range(len(operands))
    chosen = if_true(*[copies[0][place] for place in places])
    return torch.where(condition, chosen, if_false(*[copies[1][place] for place in places]))


@public
def _copies(condition: Tensor, *operands: Any) -> tuple[list[Any], list[Any]]:
    _check(condition, operands)
    return _only_where(condition, operands), _only_where(~condition, operands)


def _only_where(keep: Tensor, operands: tuple[Any, ...]) -> list[Any]:
    """Copies of the operands, through which derivatives pass only where `keep` holds."""
    floats = [x for x in operands if isinstance(x, Tensor) and x.is_floating_point()]
    dtypes = [x.dtype for x in floats if x.ndim]
    copies = []
    for x in operands:
        if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()):
            if dtypes and x.ndim == 0 and x.is_floating_point():
                # The copy has axes, and would decide the dtype as a 0-d tensor does not.
                x = x.to(dtypes[0])
            x = torch.where(keep, x, x.detach())
        copies.append(x)
    return copies


def _check(condition: Any, operands: tuple[Any, ...]) -> None:
    if not isinstance(condition, Tensor) or condition.dtype is not torch.bool:
        got = condition.dtype if isinstance(condition, Tensor) else check.describe(condition)
        raise TypeError(
            f"piecewise: condition must be a bool tensor, got {got}. "
            "Pass a comparison, such as x > 0."
        )
    names = ["condition", *(f"operand {position}" for position in range(len(operands)))]
    check.broadcastable("piecewise", names, (condition, *operands))
    check.one_device("piecewise", [x for x in (condition, *operands) if isinstance(x, Tensor)])
