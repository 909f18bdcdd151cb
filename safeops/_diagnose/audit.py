"""Try a function on edge inputs before training finds them."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .report import AuditReport, Finding, Report
from .rerun.dry_run import dry_run
from .rerun.edge_cases import edge_cases, is_inexact
from .torch_internals import eagerly, flatten, flatten_with_paths, format_path, is_plain, unflatten


def audit(fn: Callable[..., Any], *examples: Any) -> AuditReport:
    """Try `fn` on finite edge inputs, and report each cause of a NaN or inf once.

    The inputs are shaped like the examples: zeros, ones, equal and opposite arguments, constant
    rows, empty masks, and tiny, huge and slightly negative values. Every floating-point tensor is
    differentiated. An input that `fn` refuses by raising is no finding.

    Args:
        fn: Returns a tensor, or a tuple, list or dict of them.
        *examples: Ordinary, finite arguments for `fn`. Tensors are varied, also inside tuples,
            lists and dicts; anything else is passed as it is.

    Returns:
        A report with `ok`, `refused` (the cases, in words, on which `fn` raised) and `findings`.
        A finding has the fields of `explain`'s report, and `case` (what was tried, in words) and
        `inputs` (`fn(*inputs)` reproduces it).

    Example:
        >>> import torch, safeops as so
        >>> def rmse(prediction, target):
        ...     return (prediction - target).square().mean().sqrt()
        >>> report = so.audit(rmse, torch.rand(8), torch.rand(8))
        >>> [(finding.op, finding.case) for finding in report.findings]
        [('sqrt', 'target equal to prediction')]
    """
    if not callable(fn):
        raise TypeError(
            f"audit: fn must be callable, got {type(fn).__name__}. Write audit(loss_fn, x, y)."
        )
    arguments = _Arguments(fn, examples)
    findings: dict[object, Finding] = {}
    tried, refused = 0, []
    # Without Dynamo nothing is compiled, and importing it takes longer than the whole audit.
    uses_dynamo = "torch._dynamo" in sys.modules
    eager = eagerly() if uses_dynamo else contextlib.nullcontext()
    with eager, warnings.catch_warnings():
        for case, replacements in edge_cases(arguments.tensors):
            tried += 1
            try:
                report = _try(fn, arguments.build(replacements))
            except Exception:
                if not replacements:  # the examples themselves: the call is wrong
                    raise
                refused.append(case)
                continue
            warnings.simplefilter("ignore")  # from here on, they are about inputs that we made up
            cause = (report.op, report.file, report.line)
            if not report.ok and cause not in findings:
                findings[cause] = Finding(
                    **vars(report), case=case, inputs=arguments.build(replacements)
                )
    summary = f"{len(findings)} finding{'s' * (len(findings) != 1)} in {tried} cases"
    if refused:
        summary += f", of which the function refused {len(refused)} by raising"
    return AuditReport(list(findings.values()), refused=refused, _summary=summary)


class _Arguments:
    """The examples, with a name for each tensor in them."""

    def __init__(self, fn: Callable[..., Any], examples: tuple[Any, ...]) -> None:
        parameters = _parameter_names(fn, len(examples))
        leaves, self._structure = flatten_with_paths(examples)
        self._leaves = {parameters[path[0].idx] + format_path(path[1:]): x for path, x in leaves}  # type: ignore[attr-defined]
        self.tensors = {n: x.detach() for n, x in self._leaves.items() if isinstance(x, Tensor)}
        if not self.tensors:
            raise ValueError(
                "audit: the examples hold no tensor to vary. Write audit(loss_fn, x, y)."
            )
        for name, tensor in self.tensors.items():
            if not is_plain(tensor) or tensor.is_quantized or _is_float8(tensor):
                raise TypeError(
                    f"audit: the example for {name} must be a dense tensor that holds its values "
                    "in 16 bits or more, since audit varies them. Convert it inside fn, or bind "
                    "it with a lambda."
                )
            if not tensor.isfinite().all():
                raise ValueError(
                    f"audit: the example for {name} holds NaN or inf. Pass finite examples, and "
                    "bind a constant such as an additive mask with a lambda."
                )

    def build(self, replacements: dict[str, Tensor]) -> tuple[Any, ...]:
        """Arguments made of new tensors, of which the floating-point ones require grad."""
        copies = {
            name: tensor.clone().requires_grad_(is_inexact(tensor))
            for name, tensor in (self.tensors | replacements).items()
        }
        return unflatten((self._leaves | copies).values(), self._structure)


def _is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        parameters = list(signature.parameters.values())
    except (TypeError, ValueError):  # a built-in function
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names + [f"argument {position + 1}" for position in range(len(names), count)]


def _try(fn: Callable[..., Any], arguments: tuple[Any, ...]) -> Report:
    def run() -> list[Tensor]:
        # `fn` may change its arguments in place, which autograd forbids for a leaf.
        leaves, structure = flatten(arguments)
        copies = [x.clone() if isinstance(x, Tensor) else x for x in leaves]
        result = fn(*unflatten(copies, structure))
        outputs = [x for x in flatten(result)[0] if isinstance(x, Tensor)]
        if not outputs:
            raise TypeError(
                f"audit: fn must return a tensor, or a tuple, list or dict of them, got "
                f"{type(result).__name__}. Leave out .item() and float()."
            )
        return outputs

    return dry_run(run, "the result").report()
