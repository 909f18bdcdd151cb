"""Advice by the kind of fault alone, for when no formula or function has any of its own."""

import torch

import safeops as so

from ..kinds import EDGE, LOST_DIGITS, Kind
from .rule import REPLACE, Rule

_LOGARITHMS = ("log", "log2", "log10")
_HALVES = ("float16", "bfloat16")
_AVERAGE = "average the loss with safeops.masked_mean(..., valid)"

#: These come before a function's own twin, whose default would be finite and wrong here.
FIRST = (
    Rule(
        "divisor of an update",
        EDGE,
        "the divisor {x} is 0 where the gradients have been. Divide with safeops.safe_div, which "
        "leaves those weights where they are",
        when={"op": ("addcdiv", "div", "reciprocal", "rsqrt"), "phase": ("update",)},
    ),
    Rule(
        "limit",
        Kind.REMOVABLE,
        f"{REPLACE}, which is the limit",
        fix=lambda a, b, limit: so.safe_div(a, b, fill=limit),
        formulas=("a / b",),
        needs_limit=True,
    ),
    Rule(
        "counts",
        Kind.HOLE,
        "{x} holds counts, for which 0 is a true value: take torch.log1p of it. Only if 0 marks "
        "missing data, mask those elements out",
        when={"op": _LOGARITHMS, "are_whole": (True,)},
    ),
    Rule(
        "floor of a feature",
        Kind.HOLE,
        "a layer reads this data, so give {x} a floor at the smallest value that counts as signal. "
        "In this batch that is torch.clamp({x}, min={least})",
        when={"op": _LOGARITHMS, "use": ("feature",)},
    ),
    Rule(
        "hole",
        Kind.HOLE | Kind.PLACEHOLDER,
        "mask the missing data before this line: with valid = {x} != {value}, compute on "
        f"torch.where(valid, {{x}}, {{inside}}), and {_AVERAGE}",
        when={"use": ("target",)},
    ),
    Rule(
        "placeholder in a feature",
        Kind.PLACEHOLDER,
        "the bug lies further up, in the data: replace the {value} of missing values before this "
        "line, by a typical value, and give the model the mask {x} != {value} as a further feature",
    ),
)

_EDGES = (
    Rule(
        "series",
        Kind.SLOPED,
        "a constant in place of this 0/0 would lose its gradient. Where {x} is near 0, use the "
        "first terms of its series, which starts with {limit:g}, as a branch of safeops.piecewise",
    ),
    Rule(
        "no limit",
        Kind.UNDEFINED,
        f"{REPLACE}. This 0/0 has no value of its own, so set fill= to what it should mean",
        fix=lambda a, b: so.safe_div(a, b, fill=0.0),
        formulas=("a / b",),
        needs_limit=True,
    ),
    *(
        Rule(
            f"pole of {op}",
            Kind.POLE | Kind.HOLE | Kind.UNDEFINED,
            "no finite result is right here. If {x} should never be 0, the bug is where it is "
            "made. Otherwise use {fix}, which gives these elements 0, or what you pass as fill=",
            fix=getattr(so, f"safe_{op}"),
            when={"op": (op,)},
            needs_limit=True,
        )
        for op in ("div", "reciprocal", "rsqrt", "pow")
    ),
    *(
        Rule(
            f"pole of {op}",
            Kind.POLE,
            "no finite result is right here. If {x} should never be {value}, the bug is where it "
            "is made. Otherwise choose these elements' result with safeops.safe_{op}({x}, "
            "fill=...); the default is an outlier that the model will try to fit",
            fix=getattr(so, f"safe_{op}"),
            when={"op": (op,)},
            needs_limit=True,
        )
        for op in (*_LOGARITHMS, "log1p")
    ),
    Rule(
        "absorbed pole",
        Kind.ABSORBED_POLE,
        "a later line makes this infinity finite, but not its gradient. Bound {x} away from "
        "{value} with torch.clamp before {op}, and not only the result",
    ),
    Rule(
        "other edge",
        EDGE | Kind.HOLE,
        "keep {x} strictly inside the domain of {op}, with torch.clamp or the function's own eps=",
    ),
    Rule(
        "rotation vector",
        Kind.AXIS,
        "don't divide by the angle t to get an axis, which no safe division can fix. Keep the "
        "vector, take t with safeops.safe_norm, and write sin(t) / t as "
        "safeops.stable_sinc(t / math.pi); a whole rotation matrix is safeops.rotvec_to_matrix(v)",
    ),
    Rule(
        "mask left in",
        Kind.MASKED | Kind.CONSTANT,
        "leave the masked elements out: set them to 0 with torch.where before this line, and "
        "average with safeops.masked_mean",
    ),
    Rule(
        "tie",
        Kind.TIE,
        "if you need only the values, use torch.linalg.svdvals or torch.linalg.eigvalsh. "
        "Otherwise make them distinct with a small random diagonal",
    ),
    Rule(
        "unseen kernel",
        Kind.UNSEEN_KERNEL,
        "put the plain torch version of {op} in its place for this step. Its report will name the "
        "operator at fault, and if it has none, the bug is in the kernel",
    ),
)

_PRECISION = (
    Rule(
        "mask value",
        Kind.MASK_VALUE,
        "keep the mask as booleans, combine masks with &, and pass it to safeops.masked_softmax",
    ),
    Rule(
        "normal tail",
        Kind.ROUNDING,
        "the normal distribution's cdf loses its tail: for its logarithm, use "
        "safeops.stable_log_ndtr((value - loc) / scale), with the sign flipped for 1 - cdf",
        when={"first": ("erf", "ndtr")},
    ),
    Rule(
        "product underflows",
        Kind.UNDERFLOW,
        "keep the logarithm on {lines}, so that nothing underflows: add where you multiply, "
        "subtract where you divide, and use torch.logsumexp for sums. Take exp only of the result",
        when={"first": ("exp", "prod", "cumprod", "softmax", "sigmoid")},
    ),
    Rule(
        "exponentials that cancel",
        Kind.OVERFLOW,
        "the overflow cancels later, so don't bound it: keep the exponent, subtract where you "
        "divide, and use torch.logsumexp for sums. Take exp only of the final result",
        when={"use": ("cancels",)},
    ),
    Rule(
        "saturated",
        Kind.ROUNDING,
        "work from the logit x, which still has the digits: 1 - sigmoid(x) is torch.sigmoid(-x), "
        "its logarithm is safeops.stable_logsigmoid(-x), and log(p / (1 - p)) is x itself",
        when={"first": ("sigmoid",)},
    ),
    Rule(
        "learned scale",
        Kind.OVERFLOW | Kind.HALF_OVERFLOW,
        "nothing bounds this learned scale. Bound its logarithm where that is made, as in "
        "5 * torch.tanh({x} / 5), with the 5 as large as your model needs",
        when={"use": ("scale",)},
    ),
    Rule(
        "steep exponential",
        Kind.OVERFLOW,
        "this term is too steep to train with. Use safeops.safe_{first}({x}, max_slope=10), which "
        "saturates and bounds the gradient, and average with safeops.masked_mean",
        when={"first": ("exp", "expm1")},
    ),
    Rule(
        "exponential",
        Kind.OVERFLOW,
        "the argument x of {first} is too large. Bound it without losing its slope, as "
        "x + (torch.clamp(x, -20, 20) - x).detach(), which changes the result there",
        when={"first": ("exp2", "cosh", "sinh", "i0")},
    ),
    Rule(
        "float32",
        LOST_DIGITS | Kind.HALF_OVERFLOW,
        "{dtype} is too narrow for {lines}: convert the inputs there with .float(), outside "
        "torch.autocast, so that it runs in torch.float32",
        fix=torch.float32,
        when={"dtype": _HALVES, "is_layer": (None, False)},
    ),
    Rule(
        "float32 throughout",
        LOST_DIGITS | Kind.HALF_OVERFLOW,
        "{dtype} is too narrow for this model: run it in torch.float32. Against overflow and "
        "underflow alone, torch.bfloat16 is enough",
        fix=torch.float32,
        when={"dtype": _HALVES},
        is_for_whole_step=True,
    ),
    Rule(
        "long product",
        Kind.UNDERFLOW,
        "a long product underflows: add logarithms on {lines}, with torch.logsumexp for sums",
        when={"first": ("mul", "matmul")},
    ),
    Rule(
        "float8", Kind.HALF_OVERFLOW, "scale the values into the range of {dtype} before the cast"
    ),
    Rule(
        "steep root",
        Kind.NEAR_POLE,
        "the slope is true, but too large to train with: bound it with max_slope= of "
        "safeops.safe_sqrt, or of safeops.sqrt_diff_loss",
        when={"first": ("sqrt", "sqrt_diff_loss")},
    ),
    Rule(
        "near a pole",
        Kind.NEAR_POLE,
        "that divisor is nearly 0, so the result is true but huge: bound it with min_abs= of "
        "safeops.safe_div, sized from your data",
    ),
    Rule(
        "huge input",
        Kind.HUGE_INPUT,
        "rescale that input, for example with safeops.masked_standardize(x, None, dim=0)",
    ),
    Rule("float64", LOST_DIGITS, "compute {lines} in torch.float64", fix=torch.float64),
    Rule(
        "overflow",
        Kind.OVERFLOW,
        "scale the values down before they become huge, on {lines}",
    ),
    Rule(
        "singular",
        Kind.SINGULAR,
        "add a multiple of torch.eye to the matrix, as large as the noise in your data",
    ),
)

_FURTHER_UP = (
    Rule(
        "outside",
        Kind.OUTSIDE,
        "the bug lies further up, where {x} is made, and a safe operator would hide it. The model "
        "predicts it, so let it predict something with no bound, and map that into the domain, as "
        "torch.nn.functional.softplus does for a positive number",
        when={"is_learned": (True,)},
    ),
    Rule(
        "wrong data",
        Kind.OUTSIDE,
        "the bug lies further up, where {x} is made, and a safe operator would hide it. Correct "
        "it there, or mask these elements out before this line",
    ),
    Rule(
        "cut off",
        Kind.CUT_OFF,
        "the bug lies further up: a prediction that is cut off at 0 has no gradient to come back "
        "with. Make it positive with torch.nn.functional.softplus",
    ),
    Rule(
        "zero setting",
        Kind.ZERO_SETTING,
        "the bug lies further up, in the setting or count that gives this number, and a safe "
        "operator would hide it. If it counts elements and may be 0, skip the term then",
    ),
    Rule(
        "masked target",
        Kind.IMPOSSIBLE_TARGET,
        "the bug lies further up: the mask or the target is wrong. Label smoothing, too, puts a "
        "target on every masked class",
    ),
    Rule(
        "infinite argument",
        Kind.INFINITE_ARGUMENT,
        "the bug lies further up, where that value is made; if it is padding, mask it out",
    ),
    Rule(
        "late mask",
        Kind.LATE_MASK,
        "the mask comes too late, since 0 times NaN is NaN. Before this line, take valid = "
        "torch.isfinite({x}) and go on with torch.nan_to_num({x}). A later mask that looks for NaN "
        "must then use valid, as safeops.masked_mean(..., valid) does",
    ),
    Rule(
        "missing target",
        Kind.TENSOR,
        "mask the missing values before this line: with valid = torch.isfinite({x}), "
        f"compute on torch.nan_to_num({{x}}, 0, 0, 0), and {_AVERAGE}",
        when={"use": ("target",)},
    ),
    Rule(
        "missing feature",
        Kind.TENSOR,
        "correct the data, or replace these cells before the first layer, with torch.nan_to_num. "
        "Or standardise every column, with 0 in these cells: "
        "safeops.masked_standardize(x, x.isfinite(), dim=0)",
    ),
    Rule(
        "parameter",
        Kind.PARAMETER,
        "before any training, this parameter was never initialised, or was saved like this: "
        "initialise it with torch.nn.init. Otherwise an earlier update did it: go back to good "
        "weights, and train under safeops.detect or safeops.guard, which stop at that step",
    ),
    Rule(
        "buffer",
        Kind.BUFFER,
        "an earlier batch spoiled this buffer, or it was never initialised: reset it or reload it "
        "from a good checkpoint, and train under safeops.detect to find that batch",
    ),
    Rule(
        "old gradient",
        Kind.GRADIENT,
        "an earlier backward pass, or another rank, left this gradient: clear it with "
        "torch.optim.Optimizer.zero_grad, and run that pass under safeops.detect",
    ),
    Rule("uninitialised", Kind.UNINITIALISED, "initialise it, or make it with torch.zeros"),
    Rule(
        "written nan",
        Kind.WRITTEN_NAN,
        "correct that Python number where it is made, or leave these elements out with "
        "safeops.masked_mean",
    ),
)

_UPDATES = (
    Rule(
        "clipping",
        Kind.CLIPPING,
        "clipping can't fix a gradient that is not finite. Use safeops.clip_grad_norm_, which "
        "then changes nothing, and skip the update when the norm that it returns is not finite. "
        "Trace the backward pass that made that gradient",
    ),
    Rule(
        "narrow optimizer",
        Kind.NARROW_OPTIMIZER,
        "keep the parameters in torch.float32, and get {dtype} from torch.autocast. A larger eps "
        "only hides that small gradients' squares are lost",
    ),
    Rule("zero epsilon", Kind.ZERO_EPSILON, "give the optimizer an eps above 0, such as 1e-8"),
    Rule(
        "update",
        Kind.BAD_UPDATE,
        "check the optimizer's settings, above all a scheduled learning rate, and any state that "
        "it was loaded with",
    ),
)

_GROWTH = (
    Rule("learning rate", Kind.LEARNING_RATE, "lower the learning rate{rate}"),
    Rule(
        "gradient spike",
        Kind.GRADIENT_SPIKE,
        "keep one step from doing this: clip the gradients before each update, with "
        "safeops.clip_grad_norm_(parameters, {usual:.2g}), their usual norm",
    ),
    Rule(
        "unbounded loss",
        Kind.UNBOUNDED_LOSS,
        "the loss has no lower bound, so training rewards ever larger values. Give the term that "
        "falls a floor, by bounding what the model feeds into it, such as with torch.clamp or "
        "torch.tanh. Smaller steps would only put this off",
    ),
    Rule(
        "self-feeding loss",
        Kind.SELF_FEEDING,
        "the gradient keeps pointing to larger weights, so smaller steps would only put this off. "
        "The bug is in the loss: look for a wrong sign, or a target that is computed from the "
        "model's own output",
    ),
    Rule(
        "unbounded parameter",
        Kind.UNBOUNDED_PARAMETER,
        "training keeps rewarding a larger value. Bound {name} where it is used, with torch.clamp "
        "or torch.tanh, at the largest size that your model needs",
    ),
    Rule(
        "growing input",
        Kind.GROWING_INPUT,
        "{name} grows from step to step, and the optimizer doesn't cause that. The bug is where it "
        "is made or carried over: bound it there, by resetting, clamping or normalising it",
    ),
    Rule(
        "gradient through a loop",
        Kind.GROWING_LOOP,
        "each pass multiplies the gradient, which overflows before clipping can see it. Cut the "
        "graph every few passes, by calling detach on the state",
        when={"phase": ("backward",), "is_gradient": (True,)},
    ),
    Rule(
        "growing factor",
        Kind.GROWING_LOOP,
        "each pass multiplies the state by {factor}, which reaches {size}. The bug is where that "
        "is made: it must stay between -1 and 1",
        when={"update": ("product",)},
    ),
    Rule(
        "unstable steps",
        Kind.GROWING_LOOP,
        "each pass adds to the state more than the one before, so the iteration is unstable. Take "
        "smaller steps, by making {factor} smaller",
        when={"update": ("step",)},
    ),
    Rule(
        "growing state",
        Kind.GROWING_LOOP,
        "each pass makes the state larger, and nothing bounds it. Bound what the loop's layers "
        "give, with torch.tanh or torch.nn.functional.layer_norm",
        when={"update": ("learned",)},
    ),
    Rule(
        "unstable iteration",
        Kind.GROWING_LOOP,
        "this iteration diverges, since each pass makes the state larger. The bug is in what it is "
        "given: normalise its start, or the matrix that it applies, so that a pass doesn't amplify",
    ),
)

RULES = (*_EDGES, *_PRECISION, *_FURTHER_UP, *_UPDATES, *_GROWTH)
