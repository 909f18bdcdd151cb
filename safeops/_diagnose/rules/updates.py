"""Blame an optimizer for what it made out of finite gradients."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..loop.history import History
from ..trace.callsite import find_caller, find_callsite
from ..trace.evidence import count_bad, dtype_name, layout
from ..trace.lineage import Lineage
from ..trace.sites import Site, Sites
from ..values import any_bad, bad_elements, float_parts, has_bad_elements
from .growth import Growth
from .kinds import Kind, Verdict
from .suggest import suggest
from .wording import Diagnosis


def updated_by(optimizer: Optimizer) -> list[Tensor]:
    groups = optimizer.param_groups
    return [p for group in groups for p in group["params"] if p.grad is not None]


def site_of_update(optimizer: Optimizer) -> Site:
    callsite, op = find_callsite(), f"{type(optimizer).__name__}.step"
    return Site("update", op, op, callsite, find_caller(callsite), None)


def name_in(optimizer: Optimizer | None, parameter: Tensor, sites: Sites) -> str:
    """By its name in the optimizer, in its model or in the user's code, or else by its place."""
    place = "a parameter"
    for number, group in enumerate(optimizer.param_groups if optimizer else []):
        for position, candidate in enumerate(group["params"]):
            if candidate is parameter:
                if "param_names" in group:
                    return f"parameter '{group['param_names'][position]}'"
                place = f"parameter {position} of group {number}"
    return next(filter(None, map(sites.name_of, float_parts([parameter]))), place)


def diagnose_update(
    optimizer: Optimizer, spoiled: Tensor, sites: Sites, history: History
) -> Diagnosis:
    """For an update that has left a parameter, or a part of the optimizer's state, not finite."""
    site, parameter, what, name = site_of_update(optimizer), spoiled, "a parameter", ""
    for owner, state in optimizer.state.items():
        for key, value in state.items() if isinstance(state, dict) else ():
            if value is spoiled:
                parameter, what, name = owner, "its own state", f"'{key}' of "
    part = next(filter(has_bad_elements, float_parts([spoiled])))
    count = count_bad(part, bad_elements(part), "element")
    evidence = [f"{name}{name_in(optimizer, parameter, sites)}, {layout(part)}: {count}"]
    verdict = Growth(history, is_out_of_range=True).over_steps() or _judge(optimizer, parameter)
    headline = f"{site.op} spoils {what}, though the gradients are finite"
    return Diagnosis(headline, site, None, evidence, suggest(site, [verdict], Lineage()))


def _judge(optimizer: Optimizer, parameter: Tensor) -> Verdict:
    groups = (g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
    group: dict[str, Any] = next(groups, {})
    settings = {k: float(v) for k, v in group.items() if type(v) is float or _is_scalar(v)}
    for name, value in settings.items():
        if math.isnan(value) or (name == "lr" and abs(value) > 1e6):
            return Verdict(Kind.BAD_UPDATE, f"its {name} is {value:g}")
    if (eps := settings.get("eps", group.get("eps"))) == 0:
        return Verdict(Kind.ZERO_EPSILON, "with eps=0, a gradient of 0 gives 0/0")
    if parameter.dtype == torch.float16:
        is_lost = isinstance(eps, float) and torch.tensor(eps, device="cpu").half() == 0
        reason = f"eps={eps:g} and small gradients' squares are 0" if is_lost else "it overflows"
        facts = {"dtype": dtype_name(parameter.dtype)}
        return Verdict(
            Kind.NARROW_OPTIMIZER, f"the update runs in float16, where {reason}", (), facts
        )
    for name, value in optimizer.state.get(parameter, {}).items():
        if isinstance(value, Tensor) and any_bad([value]):
            return Verdict(Kind.BAD_UPDATE, f"its state '{name}' is not finite")
    return Verdict(Kind.BAD_UPDATE, "the update itself is not finite")


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1
