"""Ways to run a step other than as it was written: with a fix in place, or in a wider dtype."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_internals import unobserved
from ..trace.callsite import Callsite, find_callsite
from ..trace.lineage import Call, Lineage, Ref
from ..trace.spelling import IN_PLACE_OPERATORS
from ..values import map_tensors, tensors_in
from .fixes import Swap
from .limits import direction
from .replay import Unavailable
from .widening import call_widely, is_narrower, widen

# These are about the tensor itself, not its values.
_UNTOUCHED = {"__get__", "__set__", "__hash__", "__deepcopy__", "__reduce_ex__", "requires_grad_"}
_UNTOUCHED |= {"register_hook", "retain_grad", "data_ptr", "untyped_storage"}
_UNTOUCHED |= {"size", "dim", "numel"}
# torch draws other numbers for float64, so these draw in float32.
_DRAWS = {"randn_like", "rand_like", "normal", "uniform", "exponential", "randn", "rand"}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
_EXACT_FACTORIES = {"zeros", "ones", "eye", "full", "empty", "arange"}


@dataclass(eq=False)
class Emphasis:
    """Scales up the gradient of the elements at fault, which among many others would not show."""

    swap: Swap
    weights: list[Tensor | None] = field(default_factory=list)  # for each call at its line


class Trial:
    """Runs each call as it is, and numbers the leaves so that runs can be compared."""

    def __init__(self, emphasis: Emphasis | None) -> None:
        self.leaves: dict[int, tuple[int, Tensor]] = {}
        self.eps = 0.0  # of the narrowest dtype that is computed in
        self.emphasis, self._calls_emphasised = emphasis, 0

    def __call__(self, call: Call, args: Any, kwargs: dict[str, Any], lineage: Lineage) -> Any:
        if call.spelling in _UNTOUCHED:
            return call.func(*args, **kwargs)
        for tensor in tensors_in((*args, *kwargs.values())):
            if tensor.requires_grad and tensor.is_leaf:
                self.leaves.setdefault(id(tensor), (len(self.leaves), tensor))
        result = self.run(call, args, kwargs, lineage)
        if isinstance(result, Tensor) and result.is_floating_point():
            self.eps = max(self.eps, torch.finfo(result.dtype).eps)
            if self.emphasis and _is_at(self.emphasis.swap, call):
                self._emphasise(result, self.emphasis.weights)
        return result

    def _emphasise(self, result: Tensor, weights: list[Tensor | None]) -> None:
        position, self._calls_emphasised = self._calls_emphasised, self._calls_emphasised + 1
        weight = weights[position] if position < len(weights) else None
        if weight is not None and weight.shape == result.shape and result.requires_grad:
            result.register_hook(lambda grad: grad * weight.to(grad.dtype))

    def run(self, call: Call, args: Any, kwargs: dict[str, Any], lineage: Lineage) -> Any:
        return call.func(*args, **kwargs)


class Mended(Trial):
    """Replaces formulas, each at its own line."""

    def __init__(self, swaps: Sequence[Swap]) -> None:
        self._swaps = swaps
        self._weights: list[Tensor | None] = []
        super().__init__(Emphasis(swaps[0], self._weights))
        self.used: set[Swap] = set()

    def run(self, call: Call, args: Any, kwargs: dict[str, Any], lineage: Lineage) -> Any:
        def live(ref: Ref) -> Tensor:
            if ref.live is None or not lineage.is_intact(ref):
                raise Unavailable  # it has been changed in place
            # The fix may save its input, which a call in place is about to overwrite.
            return ref.live.clone() if _is_in_place(call, kwargs) else ref.live

        for swap in self._swaps:
            if _is_at(swap, call):
                lineage.note_arguments(call, args, kwargs)
                found = swap.find(call)
                with unobserved():
                    like, failed = _run_apart(call, args, kwargs)
                    if swap is self._swaps[0]:
                        self._weights.append(_weight_for(failed) if found else None)
                if found:
                    result = swap.compute(found, live).reshape(like.shape).to(like.dtype)
                    self.used.add(swap)
                    return args[0].copy_(result) if _is_in_place(call, kwargs) else result
        return call.func(*args, **kwargs)


def _is_at(swap: Swap, call: Call) -> bool:
    return swap.name == call.name and swap.callsite == find_callsite()


def _run_apart(call: Call, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    """The call's own result and, if it is in full precision, where that or its slope is bad."""
    copies = map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), args)
    with torch.enable_grad():
        result = call.func(*map_tensors(torch.clone, copies), **kwargs)
    if result.itemsize < 4 or torch.is_autocast_enabled(result.device.type):
        return result.detach(), None
    failed = ~result.isfinite()
    inputs = [x for x in tensors_in(copies) if x.requires_grad and x.shape == result.shape]
    if inputs and result.requires_grad and not result.is_complex():
        # The node itself, since a backward pass would be taken for the step's.
        slopes = result.grad_fn(torch.ones_like(result))
        for slope in tensors_in([slopes]):
            failed |= ~slope.isfinite() if slope.shape == failed.shape else False
    return result.detach(), failed


def _weight_for(failed: Tensor | None) -> Tensor | None:
    if failed is None or not (count := int(failed.sum())):
        return None
    return torch.where(failed, failed.numel() / count, 1.0)


class Nudge(NamedTuple):
    """A small random move of a step's inputs. The seed chooses its direction."""

    size: float
    seed: int = 0
    moves_data: bool = False  # as well as what requires grad
    is_relative: bool = False


class Widened(Trial):
    """Computes in a wider dtype: on the given lines, or on all."""

    def __init__(
        self,
        dtype: torch.dtype,
        lines: tuple[Callsite, ...] | None,
        nudge: Nudge | None = None,
        emphasis: Emphasis | None = None,
    ) -> None:
        super().__init__(emphasis)
        self._dtype, self._lines, self._nudge = dtype, lines, nudge
        self._generator = torch.Generator().manual_seed(nudge.seed if nudge else 0)
        self._directions: dict[int, tuple[Tensor, Tensor]] = {}

    def run(self, call: Call, args: Any, kwargs: dict[str, Any], lineage: Lineage) -> Any:
        func, given = call.func, tensors_in((*args, *kwargs.values()))
        if self._lines and find_callsite()._replace(function=None) not in self._lines:
            return func(*args, **kwargs)
        if call.name in _DRAWS and self._dtype == torch.float64:
            return self._draw(call, args, kwargs)
        if not given:
            made = func(*args, **kwargs)
            if not isinstance(made, Tensor) or made.requires_grad:
                return made
            is_exact = call.name in _EXACT_FACTORIES
            return widen(made, self._dtype) if is_exact else self._widen(made)
        if _is_in_place(call, kwargs):
            target = tensors_in([kwargs.get("out"), *args])[0]
            if is_narrower(target.dtype, self._dtype):  # state from before the step
                args, kwargs = map_tensors(lambda t: _cast_like(t, target), (args, kwargs))
                return func(*args, **kwargs)
            args, kwargs = map_tensors(
                lambda t: t if t is target else self._widen(t), (args, kwargs)
            )
            return func(*args, **kwargs)
        args, kwargs = map_tensors(self._widen, (args, kwargs))
        with torch.autocast(given[0].device.type, enabled=False):
            if call.name in _DROPOUTS:
                ones = torch.ones_like(args[0], dtype=torch.float32)
                return args[0] * func(ones, *args[1:], **kwargs)
            return call_widely(func, args, kwargs, self._dtype)

    def _draw(self, call: Call, args: Any, kwargs: dict[str, Any]) -> Tensor:
        narrow_args, narrow_kwargs = map_tensors(
            lambda t: t.float() if t.dtype == torch.float64 else t, (args, kwargs)
        )
        if kwargs.get("dtype") == torch.float64:
            narrow_kwargs["dtype"] = torch.float32
        drawn = call.func(*narrow_args, **narrow_kwargs)
        if _is_in_place(call, kwargs) and args:
            return args[0].copy_(drawn)
        return drawn if drawn.requires_grad else widen(drawn)

    def _widen(self, tensor: Tensor) -> Tensor:
        wide, nudge = widen(tensor, self._dtype), self._nudge
        is_input = wide is not tensor or (tensor.requires_grad and tensor.is_leaf)
        if not (nudge and is_input and tensor.is_floating_point()):
            return wide
        if not (tensor.requires_grad or nudge.moves_data) or tensor.layout != torch.strided:
            return wide
        if id(tensor) not in self._directions:
            with unobserved():
                unit = direction(tensor.numel(), self._generator).view(tensor.shape)
                self._directions[id(tensor)] = tensor, unit.to(wide) * nudge.size
        move = self._directions[id(tensor)][1]
        return wide * (1 + move) if nudge.is_relative else wide + move


def _is_in_place(call: Call, kwargs: dict[str, Any]) -> bool:
    name = call.spelling
    if name.endswith("__"):
        return name in IN_PLACE_OPERATORS
    return name.endswith("_") or bool(kwargs.get("inplace")) or kwargs.get("out") is not None


def _cast_like(tensor: Tensor, target: Tensor) -> Tensor:
    is_wider = tensor.is_floating_point() and is_narrower(target.dtype, tensor.dtype)
    return tensor.to(target.dtype) if is_wider else tensor
