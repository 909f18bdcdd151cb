"""The likelihoods, `token_log_probs` and `clip_grad_norm_` beside the torch code that they replace.

python -m benchmarks.likelihoods   # rewrites the raw rows and the table
"""

import statistics

import torch

import safeops as so
from tests.specs import BY_ID
from tests.specs.tokens import gathered_log_softmax

from . import harness, memory, speed
from .speed_report import LARGE, Setting

NAME = "likelihoods"
OPERATORS = (
    "gaussian_nll_loss",
    "normal_kl",
    "poisson_nll_loss",
    "negative_binomial_nll_loss",
    "log_beta",
    "log_ndtr_diff",
    "binary_cross_entropy",
    "log_ratio",
    "box_iou_loss",
)
PATHS = ("plain", "fused")
LAYERS, WIDTH = 6, 512


def row(case, code, us, peak="", kept=""):
    print(case, code, round(us), peak, kept, flush=True)
    found = {"case": case, "code": code, "us": round(us, 2), "peak_bytes": peak, "kept_bytes": kept}
    return found | harness.environment()


def operator_rows():
    for name in OPERATORS:
        times = speed.measure(BY_ID[name], Setting(LARGE), ("unsafe", *PATHS), None, "cpu")
        yield from (row(name, code, time["us"]) for code, time in times.items())


def token_rows():
    operands = memory.logits(1).requires_grad_(), torch.randint(memory.VOCABULARY, (memory.TOKENS,))
    codes = {"torch": gathered_log_softmax, **dict.fromkeys(PATHS, so.token_log_probs)}
    steps, sizes = {}, {}
    for code, function in codes.items():
        mode = "on" if code == "fused" else "off"
        with so.set_fusion(mode):
            sizes[code] = memory.measure(function, operands, repeats=1)
            grad = torch.rand_like(function(*operands))
        steps[code] = speed.make_step(function, mode, operands[:1], operands[1:], grad)
    for code, time in harness.time_interleaved(steps, rounds=5).items():
        peak, kept = sizes[code]["peak_bytes"], sizes[code]["kept_bytes"]
        yield row("token_log_probs", code, time["us"], peak, kept)


def clipping_rows():
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, batch_first=True)
    for dtype in (torch.float32, torch.bfloat16):
        parameters = list(torch.nn.TransformerEncoder(layer, LAYERS).to(dtype).parameters())
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        limit = [1000.0]

        def clip(function, parameters=parameters, limit=limit):
            limit[0] *= 0.9  # so that every call has to scale
            function(parameters, limit[0])

        steps = {
            "torch": lambda: clip(torch.nn.utils.clip_grad_norm_),
            "plain": lambda: clip(so.clip_grad_norm_),
        }
        for code, time in harness.time_interleaved(steps, rounds=9).items():
            yield row(f"clip_grad_norm_ {str(dtype).removeprefix('torch.')}", code, time["us"])


def page(rows):
    found = {(r["case"], r["code"]): r for r in rows}

    def ratio(case, code, peer, column="us"):
        return float(found[case, code][column]) / float(found[case, peer][column])

    def ms(case, code):
        return f"{float(found[case, code]['us']) / 1000:.1f}"

    ratios = {path: [ratio(name, path, "unsafe") for name in OPERATORS] for path in PATHS}
    operators = [
        [f"`{name}`", ms(name, "unsafe"), *(f"{ratios[path][i]:.2f}" for path in PATHS)]
        for i, name in enumerate(OPERATORS)
    ]
    means = (f"{statistics.geometric_mean(ratios[path]):.2f}" for path in PATHS)
    operators.append(["geometric mean", "", *means])

    case, sizes = "token_log_probs", ("kept_bytes", "peak_bytes")
    tokens = [
        [
            code,
            *(f"{int(found[case, code][size]) / memory.MIB:.2f}" for size in sizes),
            *(f"{ratio(case, code, 'torch', column):.3f}" for column in ("peak_bytes", "us")),
        ]
        for code in ("torch", *PATHS)
    ]
    clipping = [
        [case.split()[1], ms(case, "torch"), f"{ratio(case, 'plain', 'torch'):.2f}"]
        for case, code in found
        if case.startswith("clip") and code == "torch"
    ]
    table = harness.markdown_table
    return (
        f"# Likelihoods, tokens and clipping\n\n{harness.LEGEND}\n"
        "All on one CPU thread, with the codes taking turns. The allocator keeps its memory, so "
        "no code pays for page faults, which would favour the one that allocates less.\n\n"
        "## Likelihoods and task losses\n\n"
        "Forward plus backward on 2^20 float32 elements, beside the formula in torch.\n\n"
        + table(["Operator", "Unsafe, ms", "Plain ÷ unsafe", "Fused ÷ unsafe"], operators)
        + "\n## Token log-probabilities\n\n"
        f"Forward plus backward on {memory.TOKENS} × {memory.VOCABULARY} bfloat16 logits, beside "
        "`log_softmax` and `gather` in bfloat16. *Kept* is held for backward. *Peak* includes the "
        "gradient, which is as large as the logits.\n\n"
        + table(["Code", "Kept, MiB", "Peak, MiB", "Peak ÷ torch", "Time ÷ torch"], tokens)
        + "\n## Gradient clipping\n\n"
        f"The gradients of a transformer with {LAYERS} layers of width {WIDTH}. Every call scales "
        "them.\n\n"
        + table(["Gradients", "torch, ms", "safeops ÷ torch"], clipping)
        + f"\n{harness.provenance(rows)}`python -m benchmarks.{NAME}` writes this page.\n"
    )


def main():
    harness.restart_without_page_faults()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = [*operator_rows(), *token_rows(), *clipping_rows()]
    harness.write_rows(NAME, rows)
    harness.write_table(NAME, page(rows))


if __name__ == "__main__":
    main()
