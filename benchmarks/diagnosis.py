"""Measure `detect`, `guard` and `explain` on training steps: `python -m benchmarks.diagnosis`."""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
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
        logits = self.head(self.encoder(hidden, mask=self.causal, is_causal=True))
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


def training_step(parameters, loss):
    optimizer = torch.optim.AdamW(parameters, 1e-4)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def gpt2(device):
    import transformers

    config = transformers.GPT2Config(
        n_layer=2, n_embd=128, n_head=4, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).to(device)
    tokens = torch.randint(VOCABULARY, (8, 64), device=device)
    return training_step(model.parameters(), lambda: model(tokens, labels=tokens).loss)


def transformer(device, compiled=False):
    model = Transformer().to(device)
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), device=device)
    run = torch.compile(model) if compiled else model
    return training_step(model.parameters(), lambda: run(tokens, None))


def gaussian_policy(device, clipped=False):
    """Its distribution and its loss lie outside any module, so each of their calls is recorded."""
    layers = nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)
    mean = nn.Sequential(*layers).to(device)
    log_std = nn.Parameter(torch.zeros(4, device=device))
    states, actions = torch.randn(64, 16, device=device), torch.randn(64, 4, device=device)
    advantages, before = torch.randn(2, 64, device=device)

    def loss():
        policy = torch.distributions.Normal(mean(states), log_std.exp(), validate_args=True)
        log_probs = policy.log_prob(actions).sum(-1)
        if not clipped:
            return -(log_probs * advantages).mean()
        ratio = (log_probs - before).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return -gain.mean() - 0.01 * policy.entropy().mean()

    return training_step([*mean.parameters(), log_std], loss)


# Each with the number of steps that are timed together.
LOOPS = {
    "GPT-2": (gpt2, 4),
    "transformer": (transformer, 2),
    "transformer, compiled": (partial(transformer, compiled=True), 2),
    "Gaussian policy": (gaussian_policy, 50),
    "Gaussian policy, PPO's loss": (partial(gaussian_policy, clipped=True), 50),
    "training, torch's operators": (partial(training.make_step, training.Unsafe), 2),
    "training, safe operators": (partial(training.make_step, training.Safe), 2),
}
CONTEXTS = {
    "detect": so.detect,
    "detect_anomaly": partial(torch.autograd.set_detect_anomaly, True),
    "detect, tracing": partial(so.detect, 0),
}


def training_loops(device):
    def side(step, count, context, stopwatch):
        with context():
            step(), step()  # the first updates of a block have more to check
            return stopwatch(lambda: [step() for _ in range(count)]) / count

    for name, (make_step, count) in LOOPS.items():
        torch.manual_seed(0)
        step = make_step(device)
        for method, context in CONTEXTS.items():
            sides = [partial(side, step, count, c) for c in (context, contextlib.nullcontext)]
            yield name, method, "plain", sides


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

    for step, method, baseline, sides in itertools.chain(training_loops(device), one_step(device)):
        for warm_up in sides * 2:
            warm_up(stopwatch)
        times = [], []
        # A ratio near 1 needs more pairs to be told from 1.
        count = pairs if method in ("detect", "guard", "plain") else max(pairs // 6, 4)
        for pair in range(count):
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
            "pairs": count,
            **harness.environment(device),
            "threads": torch.get_num_threads(),
            "safeops": so.__version__,
        }


def evaluation(device):
    """Batches from NumPy, which only the record would keep alive."""
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh()).to(device)

    @torch.no_grad()
    def step():
        model(torch.from_numpy(np.ones((256, 256), "float32")).to(device)).mean().item()

    return step


# Each with its number of steps.
LONG_RUNS = {
    "GPT-2": (gpt2, 20),
    "Gaussian policy": (gaussian_policy, 10_000),
    "evaluation, 256 kB a batch": (evaluation, 10_000),
}


def peak_memory(name, is_watched):
    """The most that this process has held, in MB, after a long run on the CPU."""
    torch.set_num_threads(1)
    make_step, steps = LONG_RUNS[name]
    step = make_step("cpu")
    with so.detect() if is_watched else contextlib.nullcontext():
        for _ in range(steps):
            step()
    status = Path("/proc/self/status").read_text()
    return round(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6)


def measure_memory():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, (_, steps) in LONG_RUNS.items():
            plain, watched = (pool.apply(peak_memory, (name, flag)) for flag in (False, True))
            yield {"run": name, "steps": steps, "plain_mb": plain, "detect_mb": watched}


def draw_table():
    rows = harness.read_rows("diagnosis")
    header = ["Step", "Method", "Baseline", "Method, ms", "Baseline, ms", "Ratio", "Pairs"]
    columns = ["step", "method", "baseline", "method_ms", "baseline_ms", "ratio", "pairs"]
    cells = [[*map(row.get, columns), f"{row['ratio_q1']}–{row['ratio_q3']}"] for row in rows]
    header.append("Quartiles")
    peaks = [list(row.values()) for row in harness.read_rows("diagnosis-memory")]
    return (
        "# What diagnosis costs\n\n"
        "The rows of `detect` time a healthy training step with AdamW, in float32, of:\n\n"
        f"- a GPT-2 with 2 layers of width 128 and {VOCABULARY} tokens, on 8 sequences of 64;\n"
        f"- a causal transformer with {LAYERS} layers of width {WIDTH}, on {BATCH} sequences of "
        f"{LENGTH};\n"
        "- a Gaussian policy with 3 layers of width 64, on 64 rows;\n"
        "- the model of [the training benchmark](training-cpu.md).\n\n"
        "The last rows time that transformer's forward and backward pass, with no optimizer step.\n"
        f"Each ratio is the median of interleaved pairs (CPU threads: {rows[0]['threads']}), and "
        "plain against plain shows the noise.\n"
        "When the loss is NaN, neither `explain` nor `detect_anomaly` runs the backward pass.\n\n"
        f"{harness.markdown_table(header, cells)}\n"
        "The peak resident memory of a whole process, on Linux:\n\n"
        f"{harness.markdown_table(['Run', 'Steps', 'Plain, MB', 'detect, MB'], peaks)}\n"
        f"{harness.provenance(rows)}"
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
    harness.write_rows("diagnosis-memory", list(measure_memory()))
    table = draw_table()
    harness.write_table("diagnosis", table)
    print(table)


if __name__ == "__main__":
    main()
