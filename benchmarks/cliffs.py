"""Looks for calls on the default CPU path that are far slower than their neighbours.

python -m benchmarks.cliffs             # everything; rewrites the raw rows and the table
python -m benchmarks.cliffs known       # only the named calls, and stores nothing
python -m benchmarks.cliffs NAME ...    # only these operators, and stores nothing
"""

import math
import sys
from functools import partial

import torch
import torch.nn.functional as F

import safeops as so
from tests.specs import BY_ID, SPECS

from . import harness

NAME = "cliffs"
ODD_VALUES = {"huge": 1e30, "tiny": 1e-30, "zero": 0.0, "-inf": -math.inf}


def step(function, *inputs, penalty=False):
    """Forward and backward. With `penalty`, backward goes through the gradient's square."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    grad = torch.rand_like(function(*inputs))

    def run():
        found = torch.autograd.grad(function(*inputs), inputs, grad, create_graph=penalty)
        if penalty and found[0].requires_grad:
            torch.autograd.grad(found[0].square().sum(), inputs, allow_unused=True)

    return run


def ratio(ours, peer, rounds=7):
    times = harness.time_interleaved({"ours": ours, "peer": peer}, rounds=rounds)
    return round(times["ours"]["us"] / times["peer"]["us"], 2)


def changed(x, place, value):
    x = x.clone()
    x[place] = value
    return x


def torch_kl(x, target):
    return (target.softmax(-1) * (target.log_softmax(-1) - x.log_softmax(-1))).sum(-1)


def known_calls():
    """The call, what it is timed against, and both steps."""
    logits, other = torch.randn(2, 128, 32000)
    labels = changed(torch.randint(32000, (128,)), 5, -100)
    x, y = torch.randn(2, 1024, 1024)
    halves, same = (logits.bfloat16(), other.bfloat16()), "the same without it"
    ours, theirs = partial(so.cross_entropy, target=labels), partial(F.cross_entropy, target=labels)
    smoothed = [step(partial(f, label_smoothing=0.1), logits) for f in (ours, theirs)]
    yield "`cross_entropy` with `label_smoothing` and an ignored label", "torch", *smoothed
    yield "`cross_entropy` in bfloat16", "torch", step(ours, halves[0]), step(theirs, halves[0])
    yield "`softmax_kl` in bfloat16", "torch", step(so.softmax_kl, *halves), step(torch_kl, *halves)
    penalties = [step(f, x, penalty=True) for f in (so.stable_tanh, torch.tanh)]
    yield "a gradient penalty through `stable_tanh`", "torch", *penalties
    odd = [step(ours, z) for z in (changed(logits, 5, -math.inf), logits)]
    yield "`cross_entropy` with one ignored row of `-inf`", same, *odd
    std = partial(so.masked_std, mask=y > -1, dim=1)
    yield "`masked_std` with one constant row", same, step(std, changed(x, 5, 0.1)), step(std, x)
    for dim in (None, 1):
        odd = [step(partial(so.safe_norm, dim=dim), z) for z in (changed(x, (5, 5), 1e30), x)]
        yield f"`safe_norm(dim={dim})` with one element of 1e30", same, *odd
    angles = [step(so.angle_between, x, z) for z in (x + 1e-3 * y, y)]
    yield "`angle_between` of nearly parallel vectors", "random vectors", *angles
    points = torch.randn(700, 64)
    clouds = {"one place": points[:1].repeat(700, 1), "seven places": points[:7].repeat(100, 1)}
    for where, cloud in clouds.items():
        steps = step(so.safe_cdist, cloud, cloud), step(so.safe_cdist, points, points.flip(0) + 0.1)
        yield f"`safe_cdist` of 700 points collapsed into {where}", "random points", *steps


def catalogue_row(spec):
    shape = (2**18,) if spec.elementwise else (512, 512)
    # As many results as the others have elements.
    shape = (512, 8) if spec.name == "safe_cdist" else shape

    def steps(function, dtype=torch.float32, odd=None, **options):
        (x, *others), extras = spec.ordinary(dtype, shape=shape)
        x = x if odd is None else changed(x, 5, odd)
        return step(lambda *inputs: function(*inputs, *extras), x, *others, **options)

    usual, row = steps(spec.call), {"operator": spec.id}
    # A record with other options has no line of its own, so it is held to the default call's.
    peer = spec if spec.naive else BY_ID[spec.name]
    inputs, extras = peer.ordinary(shape=shape)
    row["float32"] = ratio(usual, step(lambda *xs: peer.naive(*xs, *extras), *inputs), 3)
    for column, options in {
        "bfloat16": {"dtype": torch.bfloat16},
        "penalty": {"penalty": True},
    }.items():
        try:
            theirs = spec.naive and steps(spec.naive, **options)
            if theirs:
                theirs()
        except RuntimeError:  # torch lacks it in half precision, or has no second derivative.
            theirs = None
        row[column] = theirs and ratio(steps(spec.call, **options), theirs, 3)
    odd = {name: ratio(steps(spec.call, odd=value), usual, 3) for name, value in ODD_VALUES.items()}
    return {**row, "odd row": max(odd.values()), "odd value": max(odd, key=odd.get)}


def page(known, rows):
    columns = ["float32", "bfloat16", "penalty", "odd row"]
    lines = [[f"`{r['operator']}`", *(r[c] or "" for c in columns), r["odd value"]] for r in rows]
    summary = []
    for column in columns:
        found = {r["operator"]: r[column] for r in rows if r[column]}
        worst = max(found, key=found.get)
        mean = math.exp(sum(map(math.log, found.values())) / len(found))
        summary.append([column, f"{mean:.2f}", f"{found[worst]} (`{worst}`)"])
    return "\n".join(
        [
            "# Worst cases on the CPU\n\nTime of the default path, as a multiple. "
            "[Speed](../speed.md#method) gives the method.\n",
            harness.markdown_table(["Call", "Against", "Ratio"], known),
            harness.markdown_table(["Column", "Geometric mean", "Worst"], summary),
            harness.markdown_table(["Record", *columns, "made of"], lines),
            harness.provenance([harness.environment()]),
        ]
    )


def main():
    harness.restart_without_page_faults()
    torch.set_num_threads(1)
    names, known, rows = sys.argv[1:], [], []
    for call, against, ours, peer in known_calls() if names in ([], ["known"]) else ():
        known.append([call, against, ratio(ours, peer)])
        print(*known[-1], sep=" | ", flush=True)
    for spec in SPECS:
        if (not names or spec.name in names) and not spec.batched:
            rows.append(catalogue_row(spec))
            print(*rows[-1].values(), flush=True)
    if not names:
        harness.write_rows(NAME, [{**row, **harness.environment()} for row in rows])
        harness.write_table(NAME, page(known, rows))


if __name__ == "__main__":
    main()
