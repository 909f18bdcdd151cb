"""What the generic tests and the benchmarks know about an operator."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class Edge(NamedTuple):
    """Inputs on an edge, past it or infinite, with the value and the gradients of its sum."""

    inputs: tuple
    value: Any
    gradients: tuple
    extras: tuple | None = None


class Wrong(NamedTuple):
    """A loss's inputs, and the sign of each prediction's gradient."""

    inputs: tuple
    signs: Any
    extras: tuple | None = None


class Miss(NamedTuple):
    """A result beyond its bound."""

    what: str
    at: Any
    got: float
    exact: float
    ulp: float


def none(*_):
    return ()


@dataclass(kw_only=True, eq=False)
class Spec:
    """`call` and its peers take the float inputs, then the extras."""

    name: str
    call: Callable
    #: Tells apart the records of one operator. The one without is the one that is benchmarked.
    variant: str = ""
    #: For each input, an interval well inside the domain.
    ranges: tuple
    #: (shape, generator) -> masks, indices and other tensors that get no gradient.
    extras: Callable = none
    #: The value from SciPy, or NumPy where SciPy has none, on float64 arrays.
    scipy: Callable
    #: The value from mpmath.
    exact: Callable
    #: Where `scipy` and `exact` hold, on float64 arrays.
    inside: Callable = lambda *_: True
    #: Any input -> the like, less what the operator refuses as a wrong value.
    admitted: Callable = lambda x: x
    #: dtype -> Edges, and for a loss dtype -> Wrongs.
    edges: Callable = none
    wrong: Callable | None = None
    #: The unsafe torch line, and the safe idiom that people write by hand.
    naive: Callable | None = None
    idiom: Callable | None = None
    #: The torch call whose dtype under autocast the operator copies, if there is one.
    counterpart: Callable | None = None
    #: Whether half types give float32.
    returns_float32: bool = False
    #: The name of `grad_fn`, where the operator wraps another.
    node: str | None = None
    #: Whether fusion runs its own kernels, and if not, whether it does on a GPU all the same.
    fused: bool = True
    fused_on_gpu: bool = False
    #: Whether CI compiles and exports it, and runs its kernels in every dtype.
    core: bool = False
    #: Whether it waits for a CUDA device, as torch's own factorisation does.
    waits: bool = False
    #: Whether it works in a CUDA graph all the same.
    can_be_captured: bool = False
    #: Whether, as `torch.linalg.cholesky`, it has derivatives only along symmetric matrices.
    reads_one_triangle: bool = False

    #: What mpmath has answered, since every path asks the same.
    _known: dict = field(default_factory=dict, init=False, repr=False)

    shape = ()
    elementwise = False
    #: Whether an input is a batch of small matrices or vectors, whatever shape is asked for.
    batched = False

    @property
    def id(self):
        return f"{self.name}-{self.variant}" if self.variant else self.name

    def ordinary(self, dtype=torch.float32, device="cpu", shape=None, seed=0):
        """Inputs inside `ranges`, and the extras that go with them."""
        shape = self.shape if shape is None else shape
        generator = torch.Generator().manual_seed(seed)
        inputs = [
            torch.empty(shape, dtype=torch.float64).uniform_(low, high, generator=generator)
            for low, high in self.ranges
        ]
        extras = self.extras(shape, generator)
        return moved(inputs, dtype, device), moved(extras, dtype, device)

    def bound(self, extras):
        return lambda *inputs: self.call(*inputs, *extras)

    def evaluate(self, inputs, extras=(), grad=1.0):
        """The value and all gradients. `grad` is a number, a tensor, or a function of the shape."""
        inputs = [x.detach().requires_grad_() for x in inputs]
        value = self.call(*inputs, *extras)
        grad = grad(value.shape) if callable(grad) else grad
        # A dense gradient, so that every test runs the same kernel.
        grad = torch.as_tensor(grad, dtype=value.dtype).to(value.device).expand_as(value)
        return value.detach(), torch.autograd.grad(value, inputs, grad.contiguous())

    def materialise(self, case, dtype, device):
        """The inputs and extras of an Edge or a Wrong."""
        inputs = [torch.tensor(x, dtype=torch.float64) for x in case.inputs]
        if self.elementwise:
            inputs = [x.expand(self.shape).contiguous() for x in inputs]
        extras = case.extras
        if extras is None:
            extras = self.extras(inputs[0].shape, torch.Generator().manual_seed(0))
        return moved(inputs, dtype, device), moved(map(torch.as_tensor, extras), dtype, device)

    def extreme(self, dtype, device):
        """Batches of (inputs, extras) that are finite and as hard as can be."""
        raise NotImplementedError

    def misses(self, dtype, device):
        """The values and gradients that lie further from mpmath's than their bounds."""
        raise NotImplementedError

    def check_against_scipy(self, data, device):
        """Draws float64 inputs from Hypothesis's `data`, and compares the value with SciPy's."""
        raise NotImplementedError


def moved(tensors, dtype, device):
    return tuple(x.to(device, dtype if x.is_floating_point() else x.dtype) for x in tensors)
