"""The calls that are measured on a GPU, and estimated without one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import safeops as so
from tests.specs import SPECS

from ..memory import torch_entropy, torch_kl


class Sizes(NamedTuple):
    side: int = 4096
    logits: tuple = (8192, 128256)
    points: tuple = (1024, 512)


#: What a CPU gets through in a rehearsal.
SMALL = Sizes(256, (64, 32000), (128, 64))


class Case(NamedTuple):
    name: str
    unsafe: Callable
    safe: Callable
    #: (dtype, device) -> the operands. Those that require a gradient get one.
    operands: Callable

    def step(self, function, fusion, operands):
        """One forward and one backward pass, with a dense incoming gradient."""
        inputs = [x for x in operands if x.requires_grad]
        with so.set_fusion(fusion):
            grad = torch.ones_like(function(*operands))

        def run():
            with so.set_fusion(fusion):
                return torch.autograd.grad(function(*operands), inputs, grad)

        return run, grad


def catalogue(sizes):
    def case(spec):
        def operands(dtype, device):
            shape = sizes.points if spec.name == "safe_cdist" else (sizes.side,) * 2
            inputs, extras = spec.ordinary(dtype, device, shape)
            return [*(x.requires_grad_() for x in inputs), *extras]

        return Case(spec.name, spec.naive, spec.call, operands)

    return [case(spec) for spec in SPECS if not (spec.variant or (spec.batched and not spec.fused))]


def torch_log_probs(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels[:, None]).squeeze(-1)


def vocabulary(sizes):
    def logits(dtype, device):
        return torch.randn(sizes.logits, dtype=dtype, device=device).mul_(3)

    def labels(dtype, device):
        return torch.randint(sizes.logits[1], sizes.logits[:1], device=device)

    def with_logits(*others):
        return lambda *at: [logits(*at).requires_grad_(), *(make(*at) for make in others)]

    return [
        Case("cross_entropy", F.cross_entropy, so.cross_entropy, with_logits(labels)),
        Case("token_log_probs", torch_log_probs, so.token_log_probs, with_logits(labels)),
        Case("softmax_entropy", torch_entropy, so.softmax_entropy, with_logits()),
        Case("softmax_kl", torch_kl, so.softmax_kl, with_logits(logits)),
    ]


#: name: (its cases, their dtype)
SUITES = {
    "float32": (catalogue, torch.float32),
    "bfloat16": (catalogue, torch.bfloat16),
    "vocabulary": (vocabulary, torch.bfloat16),
}
#: Measured but not estimated, since its time is the host's.
SMALL_CALLS = {"small": (lambda _: catalogue(Sizes(32, points=(32, 8))), torch.float32)}


def title(suite, sizes):
    if suite == "vocabulary":
        return "Losses on {} × {} bfloat16 logits".format(*sizes.logits)
    if suite == "small":
        return "Operators on 32 × 32 float32"
    points = "{} points of {} coordinates".format(*sizes.points)
    return f"Operators on {sizes.side} × {sizes.side} {suite}, `safe_cdist` on {points}"
