"""Blame an optimizer for what it made out of finite gradients."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .callsite import find_caller, find_callsite
from .evidence import count_bad, dtype_name, layout
from .growth import Growth
from .kinds import Verdict
from .lineage import Lineage
from .sites import Site
from .suggest import suggest
from .values import any_bad, bad_elements, float_parts, has_bad_elements
from .wording import Diagnosis


def updated_by(optimizer: Optimizer) -> list[Tensor]:
    groups = optimizer.param_groups
    return [p for group in groups for p in group["params"] if p.grad is not None]


def site_of_update(optimizer: Optimizer) -> Site:
    callsite, op = find_callsite(), f"{type(optimizer).__name__}.step"
    return Site("update", op, op, callsite, find_caller(callsite), None)


def name_in(optimizer: Optimizer, parameter: Tensor) -> str:
    for number, group in enumerate(optimizer.param_groups):
        for position, candidate in enumerate(group["params"]):
            if candidate is parameter:
                if "param_names" in group:
                    return f"parameter '{group['param_names'][position]}'"
                return f"parameter {position} of group {number}"
    return "a parameter"


def diagnose_update(
    optimizer: Optimizer, parameters: Iterable[Tensor], site: Site, growth: Growth
) -> Diagnosis | None:
    """What went wrong, if the update has left one of these parameters not finite."""
    for parameter in parameters:
        for part in float_parts([parameter]):
            if has_bad_elements(part):
                count = count_bad(part, bad_elements(part), "element")
                evidence = [f"{name_in(optimizer, parameter)}, {layout(part)}: {count}"]
                verdict = growth.verdict(is_overflow=True) or _judge(optimizer, parameter)
                headline = f"{site.op} spoils a parameter, though the gradients are finite"
                return Diagnosis(
                    headline, site, None, evidence, suggest(site, [verdict], Lineage())
                )
    return None


def _judge(optimizer: Optimizer, parameter: Tensor) -> Verdict:
    groups = (g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
    group: dict[str, Any] = next(groups, {})
    settings = {k: float(v) for k, v in group.items() if type(v) is float or _is_scalar(v)}
    for name, value in settings.items():
        if math.isnan(value) or (name == "lr" and abs(value) > 1e6):
            return Verdict("update", f"its {name} is {value:g}")
    if (eps := settings.get("eps", group.get("eps"))) == 0:
        return Verdict("zero epsilon", "with eps=0, a gradient of 0 gives 0/0")
    if parameter.dtype == torch.float16:
        is_lost = isinstance(eps, float) and torch.tensor(eps, device="cpu").half() == 0
        reason = f"eps={eps:g} and small gradients' squares are 0" if is_lost else "it overflows"
        facts = {"dtype": dtype_name(parameter.dtype)}
        return Verdict("narrow optimizer", f"the update runs in float16, where {reason}", (), facts)
    for name, value in optimizer.state.get(parameter, {}).items():
        if isinstance(value, Tensor) and any_bad([value]):
            return Verdict("update", f"its state '{name}' is not finite")
    return Verdict("update", "the update itself is not finite")


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1
