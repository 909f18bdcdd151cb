"""The finite edge inputs that `audit` tries."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# A tiny value's square underflows. A huge value overflows exp, but its fourth power (in float16,
# its square) fits: a mean squared error that really doesn't fit is no fault of the code.
_TINY_AND_HUGE = {torch.float16: (1e-4, 30.0), torch.float64: (1e-200, 1e60)}
_DEFAULT_TINY_AND_HUGE = (1e-30, 1e8)

# A case in words, and the examples that it replaces, by name.
Case = tuple[str, dict[str, Tensor]]


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _tiny_and_huge(x: Tensor) -> tuple[float, float]:
    return _TINY_AND_HUGE.get(x.dtype.to_real(), _DEFAULT_TINY_AND_HUGE)


def _scaled_to(x: Tensor, size: float) -> Tensor:
    largest = x.abs().max()
    return x / largest * size if largest > 0 else torch.full_like(x, size)


def _with_first(x: Tensor, value: float, dims: int) -> Tensor:
    """A copy of `x` with `value` at index 0 of its first `dims` dimensions."""
    x = x.clone()
    x[(0,) * dims] = value
    return x


def _float_variants(x: Tensor) -> Iterator[tuple[str, Tensor]]:
    tiny, huge = _tiny_and_huge(x)
    yield "all zeros", torch.zeros_like(x)
    yield "all ones", torch.ones_like(x)
    if x.numel() > 1:
        yield "zero in one element", _with_first(x, 0, x.dim())
    if x.dim() > 1:
        yield "zero in one row", _with_first(x, 0, x.dim() - 1)
        yield "constant along each row", x[..., :1].expand_as(x).clone()
        yield "the same in every row", x[:1].expand_as(x).clone()
    yield "slightly negative in one element", _with_first(x, -1e-4, x.dim())
    yield "tiny", _scaled_to(x, tiny)
    yield "huge", _scaled_to(x, huge)
    yield "huge with its signs flipped", _scaled_to(x, -huge)


def _mask_variants(x: Tensor) -> Iterator[tuple[str, Tensor]]:
    """For bool and integer tensors, which may be masks or indices: no value is out of range."""
    low, high = ("False", "True") if x.dtype == torch.bool else ("0", "at its maximum")
    top = True if x.dtype == torch.bool else x.max().item()
    for word, value in (low, 0), (high, top):
        yield f"all {word}", torch.full_like(x, value)
        if x.dim() > 1:
            yield f"{word} in one row", _with_first(x, value, x.dim() - 1)


_RELATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "equal to": torch.clone,
    "opposite to": torch.neg,
}


def edge_cases(examples: dict[str, Tensor]) -> Iterator[Case]:
    """The cases for these tensors, the plainest first."""
    yield "the examples as given", {}
    examples = {name: x for name, x in examples.items() if x.numel()}
    variants = {
        name: dict(_float_variants(x) if is_inexact(x) else _mask_variants(x))
        for name, x in examples.items()
    }
    for name, by_words in variants.items():
        for words, variant in by_words.items():
            yield f"{name} {words}", {name: variant}

    floats = {name: x for name, x in examples.items() if is_inexact(x)}
    for (first, x), (second, y) in itertools.combinations(floats.items(), 2):
        if x.shape == y.shape and x.is_complex() == y.is_complex():
            for words, relate in _RELATIONS.items():
                yield f"{second} {words} {first}", {second: relate(x).to(y)}

    # Some faults need the arguments at the edge together, such as 0/0 in an overlap score.
    for words in "all zeros", "all ones", "tiny", "huge":
        together = {name: variants[name][words] for name in floats}
        if len(floats) > 1:
            yield f"{' and '.join(floats)} {words}", together
        if words == "all zeros" and 0 < len(floats) < len(examples):
            yield "every tensor all zeros", {n: torch.zeros_like(x) for n, x in examples.items()}
