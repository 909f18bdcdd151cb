"""What to write instead of the operator at fault."""

import math

import torch

from .ledger import Origin

_SAFE_TWINS = (
    *("sqrt", "rsqrt", "reciprocal", "div", "pow", "mul", "exp", "expm1", "logaddexp"),
    *("log", "log2", "log10", "log1p", "logit", "xlogy", "xlog1py", "abs", "angle"),
    *("acos", "asin", "acosh", "atanh", "atan2", "hypot", "logcumsumexp"),
    *("norm", "normalize", "cosine_similarity", "pairwise_distance", "cdist"),
)
_SAME_NAMES = ("mse_loss", "l1_loss", "huber_loss", "cross_entropy", "kl_div")
_MASKED_TWINS = ("softmax", "log_softmax", "logsumexp", "mean", "var", "std")

_REPLACEMENTS = {
    **{op: f"use safeops.safe_{op}" for op in _SAFE_TWINS},
    **{op: f"use safeops.{op}" for op in (*_SAME_NAMES, "binary_cross_entropy_with_logits")},
    **{op: f"use safeops.masked_{op}(x, mask), or safeops.safe_{op}" for op in _MASKED_TWINS},
    **{op: f"use safeops.masked_{op}(x, mask)" for op in ("sum", "amax", "amin")},
    **{op: f"use safeops.stable_{op}" for op in ("sinc", "log_ndtr", "softplus")},
    "mul": "use safeops.safe_mul, for which 0 times inf is 0",
    "pow": "use safeops.safe_pow, or safeops.signed_pow to keep the sign of a negative base",
    "acos": "use safeops.safe_acos, or safeops.angle_between for the angle of two vectors",
    "cosh": "use safeops.logcosh for log(cosh(x)), or write it with safeops.safe_exp",
    "sinh": "write it with safeops.safe_exp",
    "i0": "use safeops.log_i0 for its logarithm",
    "nll_loss": "pass the logits to safeops.cross_entropy",
    "binary_cross_entropy": "pass the logits to safeops.binary_cross_entropy_with_logits",
    "multi_head_attention_forward": (
        "pass need_weights=False, so that torch.nn.functional.scaled_dot_product_attention "
        "handles fully masked rows, or write the attention with safeops.masked_softmax"
    ),
}
_SYNONYMS = {
    "arccos": "acos",
    "arcsin": "asin",
    "arccosh": "acosh",
    "arctanh": "atanh",
    "arctan2": "atan2",
    "vector_norm": "norm",
    "dist": "norm",
    "nanmean": "mean",
    "max": "amax",
    "min": "amin",
    "var_mean": "var",
    "std_mean": "std",
    "exp2": "exp",
    "square": "pow",
    "smooth_l1_loss": "huber_loss",
    "cdist_forward": "cdist",
}
_BOUNDS = {
    **{op: f"bound it with min_abs= of safeops.safe_{op}" for op in ("div", "reciprocal")},
    "sqrt": "bound the slope with max_slope= of safeops.safe_sqrt",
    "sqrt_diff_loss": "bound the slope with max_slope= of safeops.sqrt_diff_loss",
}
_GROWS_EXPONENTIALLY = {"exp", "expm1", "cosh", "sinh", "i0"}

# The aten operators whose inputs explain a fault better than their backward's own operands do.
SINGULAR_KERNELS = frozenset(
    {*_SAFE_TWINS, "std", "var", "linalg_vector_norm", "special_xlog1py"} - {"mul"}
)

# Formulas around an overflowing exp, by the operators that its result goes into.
_EXP_FORMULAS = {
    ("sum", "reciprocal"): "for exp(x) / exp(x).sum(), use safeops.safe_softmax",
    ("sum", "log"): "for log(exp(x).sum()), use safeops.safe_logsumexp",
    ("add", "reciprocal"): "for 1 / (1 + exp(x)), use safeops.stable_sigmoid(-x)",
    ("add", "log"): "for log(a + exp(x)), use safeops.stable_softplus or safeops.safe_logaddexp",
    ("log1p",): "for log1p(exp(x)), use safeops.stable_softplus",
}
# Formulas around other operators, by the call that made the last operand.
_OPERAND_FORMULAS = {
    ("div", "norm"): "for x / x.norm(), use safeops.safe_normalize",
    ("div", "sum"): "for (x * mask).sum() / mask.sum(), use safeops.masked_mean",
    ("div", "std"): "for (x - x.mean()) / x.std(), use safeops.masked_standardize",
    ("log", "softmax"): "for log(softmax(x)), use safeops.safe_log_softmax",
    ("log", "sigmoid"): "for log(sigmoid(x)), use safeops.stable_logsigmoid",
    ("mul", "log_softmax"): (
        "for p * log_p, use safeops.masked_log_softmax or safeops.softmax_entropy"
    ),
}

_BAD_DATA = (
    "mend the data, or replace these cells before the first layer, with torch.nan_to_num or "
    "safeops.masked_standardize(x, x.isfinite(), dim=0), and leave them out of the loss with "
    "safeops.masked_mean"
)
_BAD_PARAMETER = (
    "an earlier update did this: go back to good weights, and train with safeops.guard, which "
    "stops at the step that causes it"
)
_HUGE_INPUT = "rescale that input, for example with safeops.masked_standardize(x, None, dim=0)"
_HALF_OVERFLOW = (
    "float16 ends at 65504: use torch.autocast with dtype=torch.bfloat16, or run this line in "
    "float32"
)
_OVERFLOW = (
    "scale the inputs of this line down, for example with safeops.masked_standardize, or compute "
    "it in torch.float64"
)
_ALREADY_HUGE = (
    "its input is already huge, so look further back: for a division by nearly 0, which min_abs= "
    "of safeops.safe_div bounds, or for a learning rate that diverges"
)
_OUTSIDE_DOMAIN = (
    "keep the inputs inside this operator's domain, or give the other elements a branch of their "
    "own with safeops.piecewise"
)
_CONSTANT = "leave the masked elements out with safeops.masked_sum or safeops.masked_mean"
_WRITTEN_NAN = (
    "this line is given NaN as a Python number: pass a finite one, or leave these elements out "
    "with safeops.masked_mean"
)
_UNINITIALISED = "this memory is read before it is written: use torch.zeros"


def suggest(origin: Origin) -> str:
    site = origin.site
    if origin.is_deliberate:
        return _CONSTANT
    if site.phase == "input":
        if origin.is_parameter:
            return _BAD_PARAMETER
        return _HUGE_INPUT if math.isfinite(origin.value) else _BAD_DATA
    if "empty" in site.kernel:
        return _UNINITIALISED
    if origin.is_written_nan:
        return _WRITTEN_NAN
    function = site.callsite.function
    if function and origin.dtype == torch.float16 and site.phase == "backward":
        return _HALF_OVERFLOW
    # Safe operators are exact, so a gradient that is merely too large needs a bound.
    if math.isfinite(origin.value) or (function and site.phase == "backward"):
        fallback = _HUGE_INPUT if origin.huge_input else _OVERFLOW
        return _BOUNDS.get(site.op.removeprefix("safe_"), fallback)
    if function:
        return f"safeops.{function} was given an infinite value: leave it out with a mask"

    names = [_SYNONYMS.get(name, name) for name in (site.op, site.kernel)]
    op = next((name for name in names if name in _REPLACEMENTS), None)
    if origin.is_overflow and op not in _GROWS_EXPONENTIALLY:
        if origin.dtype == torch.float16:
            return _HALF_OVERFLOW
        if origin.huge_input:
            return _HUGE_INPUT
        if op in ("mse_loss", "l1_loss", "huber_loss"):
            return _ALREADY_HUGE
        if op in (None, "mul", "sum"):
            return _OVERFLOW
    if op is None:
        return _OUTSIDE_DOMAIN
    advice = _REPLACEMENTS[op]
    if formula := _formula_around(op, origin):
        advice += f"; {formula}"
    if "where" in origin.readers:
        advice += "; torch.where doesn't keep a NaN out of the gradient, but safeops.piecewise does"
    return advice


def _formula_around(op: str, origin: Origin) -> str | None:
    """The function for the whole formula that `op` appears to be a part of."""
    if op == "exp":
        readers = tuple(reader for reader in origin.readers if reader != "div")  # as a numerator
        return _EXP_FORMULAS.get(readers[:2]) or _EXP_FORMULAS.get(readers[:1])
    if origin.site.phase != "forward" or not origin.operand_makers:
        return None
    maker = origin.operand_makers[-1]
    return _OPERAND_FORMULAS.get((op, _SYNONYMS.get(maker, maker)))
