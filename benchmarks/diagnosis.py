"""Time `detect`, `guard` and `explain` on a transformer step: `python -m benchmarks.diagnosis`."""

import argparse
import contextlib
import itertools
import statistics
import time
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import safeops as so

from . import harness, training

LAYERS, WIDTH, HEADS, BATCH, LENGTH, VOCABULARY = 4, 128, 4, 16, 64, 1000


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, LAYERS)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, tokens, fault):
        hidden = self.embedding(tokens[:, :-1])
        if fault:  # at the very start, so that both tools have the whole step to go through
            hidden = hidden + (hidden * 0 if fault == "backward" else hidden).sqrt()
        logits = self.head(self.encoder(hidden, mask=self.causal))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def plain(step):
    step().backward()


def detect_anomaly(step):
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
        loss = step()
        with contextlib.suppress(RuntimeError) if step.args[1] else contextlib.nullcontext():
            loss.backward()


def explain(step):
    if so.explain(step).ok == bool(step.args[1]):
        raise AssertionError("explain was wrong about this step")


# The fault in the step, what is timed, and what it is timed against.
COMPARISONS = [
    (None, plain, plain),
    (None, so.guard, plain),
    (None, detect_anomaly, plain),
    (None, explain, plain),
    (None, explain, detect_anomaly),
    ("backward", explain, detect_anomaly),
    ("forward", explain, detect_anomaly),
]


def one_step(device):
    """The sides of each comparison, as functions that take a stopwatch and return a time."""
    torch.manual_seed(0)
    model = Transformer().to(device)
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), device=device)

    def side(method, fault, stopwatch):
        model.zero_grad()
        return stopwatch(partial(method, partial(model, tokens, fault)))

    for fault, *methods in COMPARISONS:
        sides = [partial(side, method, fault) for method in methods]
        name = f"NaN in {fault}" if fault else "healthy"
        yield name, *(method.__name__ for method in methods), sides


def training_loop(device):
    def side(step, context, stopwatch):
        with context():
            step()  # the first update of a block has more to check
            return stopwatch(lambda: (step(), step())) / 2

    for style, name in (training.Unsafe, "torch's operators"), (training.Safe, "safe operators"):
        step = training.make_step(style, device)
        for method, trace_from in ("detect, checking", None), ("detect, tracing", 0):
            contexts = partial(so.detect, trace_from), contextlib.nullcontext
            sides = [partial(side, step, context) for context in contexts]
            yield f"training, {name}", method, "plain", sides


def measure(device, pairs):
    synchronize = torch.get_device_module(device).synchronize
    # One thread's own clock doesn't count the time that other programs take.
    is_one_thread = device.type == "cpu" and torch.get_num_threads() == 1
    clock = time.thread_time if is_one_thread else time.perf_counter

    def stopwatch(run):
        synchronize()
        start = clock()
        run()
        synchronize()
        return 1000 * (clock() - start)

    for step, method, baseline, sides in itertools.chain(training_loop(device), one_step(device)):
        for warm_up in sides * 2:
            warm_up(stopwatch)
        times = [], []
        for pair in range(pairs):
            for side in (0, 1) if pair % 2 else (1, 0):
                times[side].append(sides[side](stopwatch))
        low, middle, high = statistics.quantiles([a / b for a, b in zip(*times, strict=True)])
        yield {
            "step": step,
            "method": method,
            "baseline": baseline,
            "method_ms": f"{statistics.median(times[0]):.2f}",
            "baseline_ms": f"{statistics.median(times[1]):.2f}",
            "ratio": f"{middle:.3f}",
            "ratio_q1": f"{low:.3f}",
            "ratio_q3": f"{high:.3f}",
            "pairs": pairs,
            **harness.environment(device),
            "threads": torch.get_num_threads(),
            "safeops": so.__version__,
        }


def draw_table():
    rows = harness.read_rows("diagnosis")
    header = ["Step", "Method", "Baseline", "Method, ms", "Baseline, ms", "Ratio", "Quartiles"]
    columns = ["step", "method", "baseline", "method_ms", "baseline_ms", "ratio"]
    cells = [[*map(row.get, columns), f"{row['ratio_q1']}–{row['ratio_q3']}"] for row in rows]
    return (
        "# What diagnosis costs\n\n"
        "The training rows time the AdamW step of [the training benchmark](training-cpu.md) inside "
        "a `detect` block.\n"
        f"The others time the forward and backward pass of a causal transformer: {LAYERS} layers "
        f"of width {WIDTH}, {BATCH} sequences of {LENGTH} tokens, float32, no optimizer step.\n"
        f"Each row is the median of {rows[0]['pairs']} interleaved pairs (CPU threads: "
        f"{rows[0]['threads']}), and plain against plain shows the noise.\n"
        "When the loss is NaN, neither `explain` nor `detect_anomaly` runs the backward pass.\n\n"
        f"{harness.markdown_table(header, cells)}\n{harness.provenance(rows)}"
        "`python -m benchmarks.diagnosis` writes this page.\n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    harness.restart_without_page_faults()
    torch.set_num_threads(options.threads)
    harness.write_rows("diagnosis", list(measure(options.device, options.pairs)))
    table = draw_table()
    harness.write_table("diagnosis", table)
    print(table)


if __name__ == "__main__":
    main()
