"""Advice for a fault inside `torch.distributions`, whose lines the user can't edit."""

from ..kinds import EDGE, LOST_DIGITS, RANGE, Kind
from .rule import Rule

RULES = (
    Rule(
        "squashed distribution",
        EDGE | Kind.HOLE | LOST_DIGITS,
        "torch.distributions inverts the TanhTransform, and ±1 has no inverse. Keep the sample "
        "from before the tanh: its log-probability is the base distribution's, less "
        "safeops.tanh_log_det of it. If only the squashed value is left, clamp it to ±(1 - 1e-6) "
        "in float32 before log_prob",
        inside="TanhTransform",
    ),
    Rule(
        "no class left",
        Kind.MASKED | Kind.UNDEFINED,
        "every class of a row is masked out or has probability 0, so there is no distribution: "
        "keep one class allowed in each row, or leave such rows out",
        inside="Categorical.__init__",
    ),
    Rule(
        "negative binomial",
        EDGE | RANGE,
        "its lgamma terms cancel or overflow when the mean or the shape is extreme: pass their "
        "logarithms to safeops.negative_binomial_nll_loss(log_mean, count, log_shape=log_shape)",
        inside="NegativeBinomial",
    ),
    Rule(
        "probabilities underflow",
        Kind.UNDERFLOW,
        "stay in log space, and pass logits= in place of probs=",
        inside="Categorical.__init__",
    ),
    Rule(
        "parameter underflows",
        Kind.UNDERFLOW,
        "that line's result must not reach 0: bound its argument from below with torch.clamp, at "
        "the smallest value that makes sense for your data",
        inside="torch.distributions",
    ),
    Rule(
        "edge of a distribution",
        EDGE | Kind.HOLE | Kind.ROUNDING | Kind.MASKED,
        "this lies inside torch.distributions, so change what you pass: keep values and "
        "parameters strictly inside their range, with torch.clamp",
        inside="torch.distributions",
    ),
)
