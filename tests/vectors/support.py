"""Calls and comparisons that the tests of vectors and losses share."""

import torch

from ..floats import smallest


def evaluate(function, *inputs, seed=None):
    """The value and all gradients, for an incoming gradient of ones or, with a seed, at random."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = function(*inputs)
    grad = torch.ones_like(value)
    if seed is not None:
        # Quarters are exact in every dtype.
        drawn = torch.randint(-4, 5, value.shape, generator=torch.Generator().manual_seed(seed))
        grad = (drawn / 4 + (value.ndim == 0) * 2).to(value)
    return value.detach(), *torch.autograd.grad(value, inputs, grad)


def assert_agree(function, peer, *inputs):
    """In value and gradients, on float64 inputs."""
    got, want = (evaluate(f, *inputs, seed=0) for f in (function, peer))
    torch.testing.assert_close(got, want, rtol=1e-10, atol=1e-12)


def assert_relative(got, want, ulp=16):
    """With no absolute tolerance, so that a flushed tail or an inexact 0 fails."""
    want = torch.as_tensor(want, dtype=torch.float64).cpu().expand(got.shape)
    rtol = torch.finfo(got.dtype).eps * (1 if got.itemsize == 2 else ulp)
    torch.testing.assert_close(got.double().cpu(), want, rtol=rtol, atol=smallest(got.dtype))


def randn(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64).to(device)


def rand(*shape, device="cpu"):
    return torch.rand(shape, dtype=torch.float64).to(device)
