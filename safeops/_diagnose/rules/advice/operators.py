"""Advice for one torch function."""

import safeops as so

from ..kinds import EDGE, RANGE, TOO_LARGE, Kind
from .rule import Rule

_ON_EDGE = Kind.ON_EDGE | Kind.UNUSED
_EMPTY = Kind.ON_EDGE | Kind.MASKED


def _twins(kinds: Kind, *ops: str, text: str = "use {fix}") -> list[Rule]:
    """For functions that safeops has a replacement for, with the same arguments."""
    twins = {op: getattr(so, f"safe_{op}", None) or getattr(so, op) for op in ops}
    return [Rule(op, kinds, text, fix=twin, when={"op": (op,)}) for op, twin in twins.items()]


def _words(name: str, kinds: Kind, ops: tuple[str, ...], text: str) -> Rule:
    return Rule(name, kinds, text, when={"op": ops})


RULES = (
    *_twins(_ON_EDGE, "sqrt", "acos", "asin", "acosh", "hypot", "pow"),
    *_twins(_ON_EDGE | TOO_LARGE, "atan2", "angle"),
    *_twins(Kind.UNUSED, "log", "log2", "log10", "log1p", "logit", "atanh"),
    *_twins(Kind.UNUSED, "div", "reciprocal", "rsqrt", "exp", "expm1"),
    *_twins(EDGE | Kind.MASKED, "xlogy", "logaddexp", "logcumsumexp"),
    # A length has a gradient at 0 in torch, but its second derivative there is 0/0.
    *_twins(EDGE | Kind.OVERFLOW | Kind.HUGE_INPUT, "norm", "cdist", "pairwise_distance"),
    *_twins(EDGE | RANGE, "normalize", "cosine_similarity"),
    *_twins(Kind.ON_EDGE, "cross_entropy", "mse_loss", "l1_loss"),
    *_twins(_EMPTY, "kl_div"),
    *_twins(_EMPTY, "mul", text="use {fix}, for which 0 times inf is 0"),
    *_twins(
        _EMPTY,
        *("softmax", "mean", "var", "std"),
        text="use {fix}. If a mask chose the elements, safeops.masked_{op}(x, mask) takes that too",
    ),
    _words(
        "reduction of a mask",
        Kind.MASKED,
        ("amax", "amin", "logsumexp", "log_softmax"),
        "leave the masked elements out with safeops.masked_{op}(x, mask), whose fill= is the "
        "result for a row with none left",
    ),
    _words(
        "nothing to attend to",
        Kind.MASKED,
        ("multi_head_attention_forward",),
        "pass need_weights=False, so that torch.nn.functional.scaled_dot_product_attention "
        "handles fully masked rows",
    ),
    _words(
        "every label ignored",
        Kind.ON_EDGE,
        ("nll_loss",),
        "pass the logits to safeops.cross_entropy, for which a mean of nothing is 0",
    ),
    _words(
        "poisson",
        EDGE | RANGE | Kind.MASKED,
        ("poisson_nll_loss",),
        "pass the log-rate to safeops.poisson_nll_loss",
    ),
    _words(
        "ctc",
        Kind.IMPOSSIBLE_TARGET,
        ("ctc_loss",),
        "an input has fewer frames than its target needs, counting a blank between repeated "
        "labels: check the lengths and the downsampling, or drop such samples with "
        "zero_infinity=True",
    ),
    _words(
        "not a probability",
        Kind.OUTSIDE,
        ("binary_cross_entropy",),
        "the bug lies further up: this loss takes probabilities. If these are logits, pass them "
        "to torch.nn.functional.binary_cross_entropy_with_logits",
    ),
    _words(
        "rounded probability",
        Kind.ON_EDGE | Kind.ROUNDING,
        ("binary_cross_entropy",),
        "use safeops.binary_cross_entropy, which takes a probability that has rounded past 0 or 1",
    ),
    _words(
        "negative base",
        Kind.OUTSIDE,
        ("pow",),
        "the bug lies further up, where {x} becomes negative. Only if its sign is meant to carry "
        "through, as in a cube root, write x.sign() * x.abs() ** p",
    ),
)
