"""What to do about each fault. The first entry that fits is given."""

from .entry import Entry
from .matrix_advice import MATRICES

_QUOTIENT = ("undefined", "removable", "sloped")
_EDGE = ("edge", "pole", "absorbed pole", "unused", *_QUOTIENT)
_LOST = ("underflow", "rounding", "cancellation")
_OVERFLOW = ("overflow", "half overflow", "huge input", "near pole")
_RANGE = (*_LOST, *_OVERFLOW)
_ANY = (*_EDGE, *_RANGE)


def _formula(name: str, when: tuple[str, ...], fix: str, *formulas: str) -> Entry:
    return Entry(name, when, fix=f"safeops.{fix}", formulas=formulas)


def _twin(op: str, when: tuple[str, ...], twin: str = "", text: str = "") -> Entry:
    """For an operator that safeops has a replacement for, with the same arguments."""
    twin = f"safeops.{twin or f'safe_{op}'}"
    return Entry(op, when, text or f"use {twin}", ops=(op,), fix=f"{twin}(*args, **kwargs)")


_INSIDE_TORCH = (
    Entry(
        "squashed distribution",
        (*_EDGE, *_LOST),
        "torch.distributions inverts the TanhTransform, and ±1 has no inverse. Keep the sample "
        "from before the tanh: its log-probability is the base distribution's, less "
        "safeops.tanh_log_det of it. If only the squashed value is left, clamp it to ±(1 - 1e-6) "
        "in float32 before log_prob",
        inside="TanhTransform",
    ),
    Entry(
        "no class left",
        ("masked", "undefined"),
        "every class of a row is masked out or has probability 0, so there is no distribution: "
        "keep one class allowed in each row, or leave such rows out",
        inside="Categorical.__init__",
    ),
    Entry(
        "negative binomial",
        (*_EDGE, *_RANGE),
        "its lgamma terms cancel or overflow when the mean or the shape is extreme: pass their "
        "logarithms to safeops.negative_binomial_nll_loss(log_mean, count, log_shape=log_shape)",
        inside="NegativeBinomial",
    ),
    Entry(
        "probabilities underflow",
        ("underflow",),
        "stay in log space, and pass logits= in place of probs=",
        inside="Categorical.__init__",
    ),
    Entry(
        "distribution in log space",
        ("underflow",),
        "that line's result must not reach 0: bound its argument from below with torch.clamp, or "
        "add the smallest value that makes sense for your data. For a log-probability or a KL "
        "divergence, work from the log-variance, which doesn't underflow: a normal distribution "
        "has safeops.gaussian_nll_loss and safeops.normal_kl",
        inside="torch.distributions",
    ),
    Entry(
        "edge of a distribution",
        (*_EDGE, "rounding", "masked"),
        "this lies inside torch.distributions, so change what you pass: keep values and "
        "parameters strictly inside their range with torch.clamp, or a floor that suits your "
        "data, and pass logits= in place of probs=",
        inside="torch.distributions",
    ),
)

_FORMULAS = (
    _formula("log1mexp", _ANY, "log1mexp(x)", "log(1 - exp(x))", "log1p(-exp(x))"),
    _formula("logdiffexp", _RANGE, "logdiffexp(a, b)", "log(exp(a) - exp(b))"),
    _formula("log of exps", _RANGE, "safe_logaddexp(a, b)", "log(exp(a) + exp(b))"),
    _formula("log of a sum", _RANGE, "safe_logsumexp(x, dim)", "log(sum(exp(x)))"),
    _formula("softplus", _RANGE, "stable_softplus(x)", "log(1 + exp(x))", "log1p(exp(x))"),
    _formula("inverse softplus", _RANGE, "inverse_softplus(x)", "log(exp(x) - 1)", "log(expm1(x))"),
    _formula("log_softplus", _RANGE, "log_softplus(x)", "log(softplus(x))"),
    _formula(
        "logsigmoid", _RANGE, "stable_logsigmoid(x)", "log(sigmoid(x))", "log(1 / (1 + exp(-x)))"
    ),
    _formula(
        "complement", _RANGE, "stable_logsigmoid(-x)", "log(1 - sigmoid(x))", "log1p(-sigmoid(x))"
    ),
    _formula(
        "log of a softmax",
        _RANGE,
        "safe_log_softmax(x, dim)",
        "log(softmax(x))",
        "log(exp(x) / sum(exp(x)))",
    ),
    _formula(
        "tanh_log_det", _RANGE, "tanh_log_det(x)", "log(1 - tanh(x) ** 2)", "log1p(-tanh(x) ** 2)"
    ),
    _formula("logcosh", _RANGE, "logcosh(x)", "log(cosh(x))"),
    _formula("log_i0", _RANGE, "log_i0(x)", "log(i0(x))"),
    _formula("log of ndtr", _RANGE, "stable_log_ndtr(x)", "log(ndtr(x))"),
    _formula(
        "log of erf",
        _RANGE,
        "stable_log_ndtr(x * math.sqrt(2))",
        "log(0.5 * (1 + erf(x)))",
        "log((1 + erf(x)) / 2)",
    ),
    _formula("normal interval", _RANGE, "log_ndtr_diff(a, b)", "log(ndtr(a) - ndtr(b))"),
    _formula("log_beta", _RANGE, "log_beta(a, b)", "lgamma(a) + lgamma(b) - lgamma(a + b)"),
    _formula("log_ratio", _RANGE, "log_ratio(a, b)", "log(a / b)"),
    Entry(
        "ratio in decibels",
        (*_EDGE, *_RANGE),
        "use safeops.log_ratio(a, b), over math.log(10) for log10, and mask out the pairs whose a "
        "is 0. A safe division would score a perfect estimate, whose b is 0, as the worst",
        formulas=("log10(a / b)",),
    ),
    _formula("softmax of exps", _RANGE, "safe_softmax(x, dim)", "exp(x) / sum(exp(x))"),
    _formula(
        "softmax with a mask",
        _ANY,
        "masked_softmax(x, mask.expand_as(x) != 0, dim)",
        "exp(x) * mask / sum(exp(x) * mask)",
    ),
    _formula("sigmoid of -x", _RANGE, "stable_sigmoid(-x)", "1 / (1 + exp(x))"),
    _formula("sigmoid", _RANGE, "stable_sigmoid(x)", "exp(x) / (1 + exp(x))"),
    _formula("gated", _RANGE, "stable_sigmoid(-x) * a", "a / (1 + exp(x))"),
    _formula(
        "tanh",
        _RANGE,
        "stable_tanh(x)",
        "(exp(x) - exp(-x)) / (exp(x) + exp(-x))",
        "sinh(x) / cosh(x)",
    ),
    _formula("sinc", _ANY, "stable_sinc(t / math.pi)", "sin(t) / t"),
    _formula("scaled sinc", _ANY, "stable_sinc(c * t / math.pi) * c", "sin(c * t) / t"),
    _formula("divided sinc", _ANY, "stable_sinc(t / c / math.pi) / c", "sin(t / c) / t"),
    _formula("versine", _ANY, "stable_sinc(t / math.tau) ** 2 / 2", "(1 - cos(t)) / t ** 2"),
    _formula("exprel", _ANY, "exprel(x)", "(exp(x) - 1) / x", "expm1(x) / x"),
    _formula("decay", _ANY, "exprel(-x)", "(1 - exp(-x)) / x"),
    _formula(
        "scaled exprel", _ANY, "exprel(c * x) * c", "(exp(c * x) - 1) / x", "expm1(c * x) / x"
    ),
    _formula("Box-Cox", _ANY, "exprel(a * torch.log(x)) * torch.log(x)", "(x ** a - 1) / a"),
    Entry(
        "rotation vector",
        ("axis",),
        "don't divide by the angle t to get an axis, which no safe division can mend. For "
        "a rotation matrix, use safeops.rotvec_to_matrix(v). Otherwise keep the "
        "vector, take t with safeops.safe_norm, and write sin(t) / t as "
        "safeops.stable_sinc(t / math.pi) and (1 - cos(t)) / t ** 2 as "
        "safeops.stable_sinc(t / math.tau) ** 2 / 2",
    ),
    _formula(
        "angle of vectors",
        _ANY,
        "angle_between(a, b, dim)",
        "acos(cosine_similarity(a, b))",
        "acos(clamp(cosine_similarity(a, b), -1, 1))",
        "acos(sum(a * b) / (norm(a) * norm(b)))",
    ),
    _formula(
        "cosine", _ANY, "safe_cosine_similarity(a, b, dim)", "sum(a * b) / (norm(a) * norm(b))"
    ),
    _formula("unit vector", _ANY, "safe_normalize(x, p, dim)", "x / norm(x)"),
    _formula(
        "unit vector by hand",
        _ANY,
        "safe_normalize(x, 2, dim)",
        "x / sqrt(sum(x ** 2))",
        "x * rsqrt(sum(x ** 2))",
    ),
    Entry(
        "standardize",
        _ANY,
        "for {formula}, use {fix}; its min_std= keeps nearly equal values from being blown up",
        fix="safeops.masked_standardize(x, None, dim, correction=correction)",
        formulas=("(x - mean(x)) / std(x)", "(x - mean(x)) / sqrt(var(x))"),
    ),
    Entry(
        "no label counts",
        ("undefined",),
        "every label of this batch is ignored, as happens when truncation cuts off all of an "
        "answer: leave such samples out of the data, or skip the batch",
        formulas=("cross_entropy(_) / _", "nll_loss(_) / _"),
    ),
    _formula("weighted mean", _EDGE, "masked_mean(x, mask, dim)", "sum(x * mask) / sum(mask)"),
    _formula(
        "deviation by moments",
        _ANY,
        "safe_std(x, dim, correction=0)",
        "sqrt(mean(x ** 2) - mean(x) ** 2)",
    ),
    Entry(
        "distances by products",
        ("edge", "cancellation"),
        "if these are distances, |a|² + |b|² - 2 a·b loses every digit for close points: use "
        "safeops.safe_cdist(a, b)",
        formulas=tuple(
            f"sqrt({outer.format(inner.format(product))})"
            for outer in ("{}", "clamp({})", "relu({})")
            for inner in ("_ - {}", "_ - {} + _")
            for product in ("_ @ _", "2 * (_ @ _)")
        ),
    ),
    Entry(
        "length",
        ("edge",),
        "use safeops.safe_sqrt, or for the whole of {formula}, {fix}",
        fix="safeops.safe_norm(x, 2, dim)",
        formulas=("sqrt(sum(x ** 2))",),
    ),
    _formula("length out of range", _RANGE, "safe_norm(x, 2, dim)", "sqrt(sum(x ** 2))"),
    _formula("rms", _RANGE, "safe_rms(x, dim)", "sqrt(mean(x ** 2))"),
    _formula("two sides", _ANY, "safe_hypot(a, b)", "sqrt(a ** 2 + b ** 2)"),
    Entry(
        "focal weight",
        _LOST,
        fix="torch.exp(gamma * safeops.stable_logsigmoid(-x))",
        formulas=("(1 - sigmoid(x)) ** gamma",),
    ),
    _formula("x log y", ("unused",), "safe_xlogy(x, y)", "x * log(y)"),
    Entry(
        "Bose factor",
        _OVERFLOW,
        fix="a * torch.exp(-x) / -torch.expm1(-x)",
        formulas=("a / (exp(x) - 1)", "a / expm1(x)"),
    ),
    Entry(
        "normal tail",
        ("rounding",),
        "the normal distribution's cdf loses its tail: for its logarithm, use "
        "safeops.stable_log_ndtr((value - loc) / scale), with the sign flipped for 1 - cdf, and "
        "safeops.log_ndtr_diff for a bin between two values",
        first=("erf", "ndtr"),
    ),
    Entry(
        "log space",
        ("underflow", "overflow", "half overflow"),
        "stay in log space from that line to the logarithm: leave out exp, add where you multiply, "
        "and use torch.logsumexp or torch.logcumsumexp for a sum, torch.log_softmax for softmax "
        "and torch.nn.functional.logsigmoid for sigmoid",
        fix="log_space",
        formulas=("log(x)",),
        first=("exp", "prod", "cumprod", "mul", "div", "pow", "softmax", "sigmoid", "mean", "sum"),
        reaches_back=True,
    ),
)

_LIKELIHOODS = (
    Entry(
        "gaussian",
        _RANGE,
        "if this is a normal distribution's likelihood, use "
        "safeops.gaussian_nll_loss(mean, target, log_var=log_var), which never forms the variance",
        formulas=("(_ - _) ** 2 / exp(_)", "(_ - _) ** 2 * exp(-_)"),
    ),
    Entry(
        "normal KL",
        _RANGE,
        "if this is the KL term of a VAE, use safeops.normal_kl(mean, log_var). A log-variance "
        "that large also calls for a lower learning rate, or a last layer that starts near 0",
        formulas=("1 + v - _ ** 2 - exp(v)", "_ ** 2 + exp(v) - 1 - v", "_ ** 2 + exp(v) - v - 1"),
    ),
    Entry(
        "poisson",
        (*_ANY, "masked"),
        "pass the log-rate to safeops.poisson_nll_loss",
        ops=("poisson_nll_loss",),
    ),
    Entry(
        "bernoulli",
        ("pole", "unused", "edge"),
        "use safeops.binary_cross_entropy(p, y), whose gradient leads back from 0 and 1, or "
        "safeops.binary_cross_entropy_with_logits if you have the logits",
        formulas=("y * log(p) + (1 - y) * log(1 - p)",),
    ),
    Entry(
        "padded tokens",
        ("edge", "masked"),
        "use safeops.token_log_probs(logits, tokens, mask=mask), on which padding has no effect",
        formulas=("gather(log_softmax(_)) * mask",),
    ),
    Entry(
        "intersection over union",
        ("undefined", "half overflow"),
        "if these are the areas of boxes, use safeops.box_iou_loss(boxes, targets), which takes "
        "boxes of any size, or of none",
        formulas=("common / (_ * _ + _ * _ - common)",),
        reaches_back=True,
    ),
)

_ON_EDGE = ("edge", "unused")
_OPERATORS = (
    *(_twin(op, _ON_EDGE) for op in ("sqrt", "asin", "acosh", "hypot")),
    *(_twin(op, (*_ON_EDGE, *_OVERFLOW)) for op in ("atan2", "angle")),
    *(_twin(op, ("unused",)) for op in ("log", "log2", "log10", "log1p", "logit", "atanh")),
    *(_twin(op, ("unused",)) for op in ("div", "reciprocal", "rsqrt", "exp", "expm1")),
    *(_twin(op, (*_EDGE, "masked")) for op in ("xlogy", "logaddexp", "logcumsumexp")),
    *(_twin(op, ("edge", "overflow", "huge input")) for op in ("norm", "cdist")),
    *(_twin(op, ("edge",), op) for op in ("cross_entropy", "mse_loss", "l1_loss")),
    _twin(
        "acos",
        _ON_EDGE,
        text="use safeops.safe_acos, or safeops.angle_between for the angle of two vectors",
    ),
    _twin("pow", _ON_EDGE),
    _twin(
        "mul",
        ("edge", "masked"),
        text="use safeops.safe_mul, for which 0 times inf is 0; for p * log_p, use "
        "safeops.masked_log_softmax or safeops.softmax_entropy",
    ),
    *(
        _twin(
            op, ("edge", "masked"), text=f"use safeops.masked_{op}(x, mask), or safeops.safe_{op}"
        )
        for op in ("softmax", "mean", "var", "std")
    ),
    _twin("normalize", _ANY),
    _twin("kl_div", ("edge", "masked"), "kl_div"),
    Entry(
        "reduction of a mask",
        ("masked",),
        "leave the masked elements out with safeops.masked_{op}(x, mask), whose fill= is the "
        "result for a row with none left",
        ops=("amax", "amin", "max", "min", "mean", "logsumexp", "log_softmax"),
    ),
    Entry(
        "nothing to attend to",
        ("masked",),
        "pass need_weights=False, so that torch.nn.functional.scaled_dot_product_attention "
        "handles fully masked rows, or write the attention with safeops.masked_softmax",
        ops=("multi_head_attention_forward",),
    ),
    Entry(
        "every label ignored",
        ("edge",),
        "pass the logits to safeops.cross_entropy, for which a mean of nothing is 0",
        ops=("nll_loss",),
    ),
    Entry(
        "ctc",
        ("impossible target",),
        "an input has fewer frames than its target needs, counting a blank between repeated "
        "labels: check the lengths and the downsampling, or drop such samples with "
        "zero_infinity=True",
        ops=("ctc_loss",),
    ),
    Entry(
        "not a probability",
        ("outside",),
        "the bug lies further up: this loss takes probabilities. If these are logits, pass them "
        "to torch.nn.functional.binary_cross_entropy_with_logits",
        ops=("binary_cross_entropy",),
    ),
    Entry(
        "rounded probability",
        ("edge", "rounding"),
        "use safeops.binary_cross_entropy, which takes a probability that has rounded past 0 or 1",
        ops=("binary_cross_entropy",),
    ),
    Entry(
        "negative base",
        ("outside",),
        "the bug lies further up, where the base becomes negative. Only if its sign is meant to "
        "carry through, as in a cube root, write x.sign() * x.abs() ** p",
        ops=("pow",),
    ),
)

_BY_KIND = (
    Entry(
        "limit",
        ("removable",),
        "use {fix}, which is the limit",
        fix="safeops.safe_div(a, b, fill={limit})",
        formulas=("a / b",),
        needs_limit=True,
    ),
    Entry(
        "series",
        ("sloped",),
        "a constant in place of this 0/0 would lose its gradient. Near 0, use the first terms of "
        "its series, which starts with {limit}, as a branch of safeops.piecewise",
    ),
    Entry(
        "no limit",
        ("undefined",),
        "decide what this 0/0 should be, and pass that to safeops.safe_div(a, b, fill=...): 0 "
        "for a mean of nothing, 1 for the overlap of two empty sets",
        fix="safeops.safe_div(a, b)",
        formulas=("a / b",),
        needs_limit=True,
    ),
    Entry(
        "pole of a quotient",
        ("pole",),
        "no finite result is right here. If that 0 is not expected, the bug is where it is made. "
        "If it is, as for a node with no neighbours, choose the result with "
        "safeops.safe_{op}(..., fill=...)",
        fix="safeops.safe_{op}(*args)",
        ops=("div", "reciprocal", "rsqrt", "pow"),
        needs_limit=True,
    ),
    Entry(
        "pole of a logarithm",
        ("pole",),
        "no finite result is right here. If that input is not expected, the bug is where it is "
        "made. If it is, mask these elements out, or choose their result with "
        "safeops.safe_{op}(x, fill=...); the default is an outlier that the model will try to fit",
        fix="safeops.safe_{op}(*args)",
        ops=("log", "log2", "log10", "log1p"),
        needs_limit=True,
    ),
    Entry(
        "absorbed pole",
        ("absorbed pole",),
        "a later line makes this infinity finite, but not its gradient. Bound the input of {op} "
        "with torch.clamp, not its result, or give these elements their limit as a branch of "
        "safeops.piecewise",
    ),
    Entry(
        "other edge",
        _EDGE,
        "keep the input of {op} strictly inside its domain, with torch.clamp or the operator's "
        "own eps=, or give these elements a branch of their own with safeops.piecewise",
    ),
    Entry(
        "mask left in",
        ("masked", "constant"),
        "leave the masked elements out with safeops.masked_sum or safeops.masked_mean, or set "
        "them to 0 with torch.where before this line",
    ),
    Entry(
        "tie",
        ("tie",),
        "if you need only the values, use torch.linalg.svdvals or torch.linalg.eigvalsh. "
        "Otherwise detach the vectors, or make the values distinct with a small random diagonal",
    ),
    Entry(
        "mask value",
        ("mask value",),
        "keep the mask as booleans, combine masks with &, and pass it to safeops.masked_softmax",
    ),
    Entry(
        "product underflows",
        ("underflow",),
        "keep the logarithm from that line on, so that nothing underflows: add where you "
        "multiply, subtract where you divide, and use torch.logsumexp or torch.logcumsumexp for "
        "sums. Take exp only of the final result",
        first=("exp", "prod", "cumprod", "softmax", "sigmoid"),
    ),
    Entry(
        "exponentials that cancel",
        ("overflow",),
        "the overflow cancels later, so don't bound it: keep the exponent, subtract where you "
        "divide, and use torch.logsumexp for sums. Take exp only of the final result",
        first=("exp",),
        before=("log", "div"),
    ),
    Entry(
        "saturated",
        ("rounding",),
        "work from the logit x, which still has the digits: 1 - sigmoid(x) is torch.sigmoid(-x), "
        "its logarithm is safeops.stable_logsigmoid(-x), and log(p / (1 - p)) is x itself",
        first=("sigmoid",),
    ),
    Entry(
        "steep exponential",
        ("overflow",),
        "the exponent is too large. Stay in log space if you can. If this term only has to push "
        "back, as a KL estimate does, use safeops.safe_exp(x, max_slope=10) or safeops.safe_expm1, "
        "which saturate and bound the gradient, and average with safeops.masked_mean",
        first=("exp", "expm1"),
    ),
    Entry(
        "exponential",
        ("overflow",),
        "the exponent is too large. Stay in log space if you can. If this term only has to push "
        "back, bound the exponent x without losing its slope: "
        "x + (torch.clamp(x, max=20) - x).detach(), which changes the result there",
        first=("exp2", "cosh", "sinh", "i0"),
    ),
    Entry(
        "float32",
        (*_LOST, "half overflow"),
        "{dtype} is too narrow here: run these lines in torch.float32, outside torch.autocast. "
        "Against overflow and underflow alone, torch.bfloat16 is enough",
        fix="float32",
        dtypes=("float16", "bfloat16"),
    ),
    Entry(
        "long product",
        ("underflow",),
        "a long product underflows: add logarithms, with torch.logsumexp for sums, or divide by "
        "the total at each step and add up the totals' logarithms",
        first=("mul", "matmul"),
    ),
    Entry(
        "float8",
        ("half overflow",),
        "scale the values into the range of {dtype} before the cast, or use a wider dtype",
    ),
    Entry(
        "steep root",
        ("near pole",),
        "the slope is true, but too large to train with: bound it with max_slope= of "
        "safeops.safe_sqrt or safeops.sqrt_diff_loss",
        first=("sqrt", "sqrt_diff_loss"),
    ),
    Entry(
        "near a pole",
        ("near pole",),
        "that divisor is nearly 0, so the result is true but huge: bound it with min_abs= of "
        "safeops.safe_div, sized from your data",
    ),
    Entry(
        "huge input",
        ("huge input",),
        "rescale that input, for example with safeops.masked_standardize(x, None, dim=0)",
    ),
    Entry(
        "float64",
        _LOST,
        "compute from that line to this one in torch.float64, or rearrange the formula so that "
        "it subtracts no nearly equal numbers",
        fix="float64",
    ),
    Entry(
        "overflow",
        ("overflow",),
        "scale the values down before they grow, or compute these lines in torch.float64. If "
        "they have grown over many steps, lower the learning rate",
        fix="float64",
    ),
    Entry(
        "singular",
        ("singular",),
        "add a multiple of torch.eye to the matrix, as large as the noise in your data, or remove "
        "the rows that repeat others",
    ),
    Entry(
        "outside",
        ("outside",),
        "the bug lies further up, where this value is made, and a safe operator would hide it. "
        "Mend or mask the data; if the model predicts it, let it predict something with no bound, "
        "such as its logarithm",
    ),
    Entry(
        "cut off",
        ("cut off",),
        "the bug lies further up: a prediction that is cut off at 0 has no gradient to come back "
        "with. Make it positive with torch.nn.functional.softplus, or predict its logarithm",
    ),
    Entry(
        "zero setting",
        ("zero setting",),
        "the bug lies further up, in the setting or count that gives this number, and a safe "
        "operator would hide it. If it counts elements and may be 0, skip the term then",
    ),
    Entry(
        "masked target",
        ("impossible target",),
        "the bug lies further up: the mask or the target is wrong. Label smoothing, too, puts a "
        "target on every masked class",
    ),
    Entry(
        "infinite argument",
        ("infinite argument",),
        "the bug lies further up, where that value is made; if it is padding, mask it out",
    ),
    Entry(
        "data",
        ("tensor",),
        "mend the data, or replace these cells before the first layer, with torch.nan_to_num or "
        "safeops.masked_standardize(x, x.isfinite(), dim=0), and leave them out of the loss with "
        "safeops.masked_mean",
    ),
    Entry(
        "parameter",
        ("parameter",),
        "before any training, this parameter was never initialised, or was saved like this: "
        "initialise it with torch.nn.init. Otherwise an earlier update did it: go back to good "
        "weights, and train under safeops.detect or safeops.guard, which stop at that step",
    ),
    Entry(
        "buffer",
        ("buffer",),
        "an earlier batch spoiled this buffer, or it was never initialised: reset it or reload it "
        "from a good checkpoint, and train under safeops.detect to find that batch",
    ),
    Entry(
        "old gradient",
        ("gradient",),
        "an earlier backward pass, or another rank, left this gradient: clear it with "
        "torch.optim.Optimizer.zero_grad, and run that pass under safeops.detect",
    ),
    Entry("uninitialised", ("uninitialised",), "initialise it, or make it with torch.zeros"),
    Entry(
        "written nan",
        ("written nan",),
        "mend that Python number where it is made, or leave these elements out with "
        "safeops.masked_mean",
    ),
    Entry(
        "clipping",
        ("clipping",),
        "clipping can't mend a gradient that is not finite. Use safeops.clip_grad_norm_, which "
        "then changes nothing, and skip the update when the norm that it returns is not finite, or "
        "pass error_if_nonfinite=True. Trace the backward pass that made that gradient",
    ),
    Entry(
        "narrow optimizer",
        ("narrow optimizer",),
        "keep the parameters in torch.float32, and get {dtype} from torch.autocast. A larger eps "
        "only hides that small gradients' squares are lost",
    ),
    Entry("zero epsilon", ("zero epsilon",), "give the optimizer an eps above 0, such as 1e-8"),
    Entry(
        "update",
        ("update",),
        "check the optimizer's settings, above all a scheduled learning rate, and any state that "
        "it was loaded with",
    ),
    Entry(
        "divergence",
        ("divergence",),
        "lower the learning rate or warm it up, and clip with safeops.clip_grad_norm_. No "
        "safe operator helps",
    ),
)

FOR_ANY_BRANCH = "; for a whole branch of torch.where, use safeops.piecewise"
IN_A_PACKAGE = (
    ". That line is in an installed package: override its function, or change the data or "
    "settings that you give it"
)
ADVICE = (*_INSIDE_TORCH, *MATRICES, *_LIKELIHOODS, *_FORMULAS, *_OPERATORS, *_BY_KIND)
