"""The inputs on which elementwise operators are measured. A batch is one tensor per argument."""

import math

import torch

from ..floats import INTEGERS, is_half, random_floats, special_values
from .oracles import needs_mpmath

# Small enough for the cache, and large enough that Python's share is small.
CHUNK = 2**17
# A prime, so that the default sweep meets every pattern of the low bits.
STRIDE = 1021


def batches(spec, dtype, count=CHUNK, stride=STRIDE):
    """The default sample. mpmath is slow, so it gets a smaller one."""
    generator = torch.Generator().manual_seed(0)
    count = 1500 if needs_mpmath(spec, dtype) else count
    if len(spec.ranges) == 2:
        yield from pairs(spec, dtype, count)
        return
    yield (specials(dtype),)
    if is_half(dtype):
        yield every_half(dtype)
        return
    yield (around_marks(spec, dtype),)
    yield (_moderate(count, generator).to(dtype),)
    yield spec.ordinary(dtype, shape=(count,))[0]
    if needs_mpmath(spec, dtype):
        yield (random_floats((count,), dtype, generator),)
    else:
        yield from sweep(stride)


def every_half(dtype):
    return (_patterns(torch.arange(-(2**15), 2**15), dtype),)


def sweep(stride=1):
    """Every `stride`-th bit pattern of float32."""
    offsets = torch.arange(CHUNK) * stride
    for start in range(-(2**31), 2**31, CHUNK * stride):
        count = len(range(start, min(start + CHUNK * stride, 2**31), stride))
        yield (_patterns(offsets[:count] + start, torch.float32),)


def specials(dtype):
    not_finite = torch.tensor([math.inf, -math.inf, math.nan], dtype=dtype)
    return torch.cat([special_values(dtype), not_finite])


def _patterns(integers, dtype):
    return integers.to(INTEGERS[dtype.itemsize]).view(dtype)


def _moderate(count, generator):
    """Sizes from 1e-4 to 1e3, where most functions bend and few bit patterns lie."""
    size = torch.empty(count, dtype=torch.float64).uniform_(-9, 7, generator=generator).exp()
    return size * torch.randn(count, generator=generator).sign()


def _steps(dtype):
    """Distances in bit patterns: the next few floats, then ever further up to a binade."""
    bits = round(-math.log2(torch.finfo(dtype).eps))
    near, far = (8, 40) if dtype == torch.float64 else (2**bits // 2**13 + 4, 40 * bits)
    steps = torch.cat([torch.arange(near), torch.logspace(2, bits, far, 2, dtype=torch.float64)])
    return torch.cat([steps, -steps]).long()


def _stepped(x, steps):
    return _patterns(x.view(INTEGERS[x.dtype.itemsize]) + steps, x.dtype)


def around_marks(spec, dtype):
    """Inputs on both sides of 0, of each edge and of each point where the formula switches."""
    edges = {edge.inputs[0] for edge in spec.edges(dtype)}
    marks = torch.tensor([-0.0, *sorted({0, *spec.switches, *edges})], dtype=torch.float64).to(
        dtype
    )
    return _stepped(marks[marks.isfinite(), None], _steps(dtype)).flatten()


def pairs(spec, dtype, count):
    """Special, random, ordinary, nearly equal and cancelling pairs, about `count` of each."""
    generator = torch.Generator().manual_seed(0)

    def grid(first, second):
        return tuple(x.flatten() for x in torch.meshgrid(first, second, indexing="ij"))

    def pick(values, count):
        return values[torch.randint(len(values), (count,), generator=generator)]

    def moderate(count):
        return _moderate(count, generator).to(dtype)

    yield grid(specials(dtype), specials(dtype))
    side = math.isqrt(count)
    for _ in range(1 if needs_mpmath(spec, dtype) else 4):
        yield grid(*(random_floats((side,), dtype, generator) for _ in range(2)))
    yield moderate(count), moderate(count)
    yield spec.ordinary(dtype, shape=(count,))[0]
    yield pick(around_marks(spec, dtype), count // 2), moderate(count // 2)

    first = torch.cat([moderate(count // 4), random_floats((count // 4,), dtype, generator)])
    yield first, _stepped(first, pick(_steps(dtype), len(first)))
    if spec.partner:
        first = torch.cat([moderate(count // 2), (torch.rand(count, generator=generator) * 4 - 2)])
        first = _stepped(first.to(dtype), pick(_steps(dtype), len(first)))
        second = spec.partner(first.double()).to(dtype)
        yield first, _stepped(second, pick(_steps(dtype), len(first)))
