"""Times a whole training step of a small transformer, and what starting up costs."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

import safeops as so

from . import harness

LAYERS, WIDTH, HEADS, BATCH, LENGTH, VOCABULARY = 2, 128, 4, 16, 64, 1000


class Unsafe:
    @staticmethod
    def attention(scores, allowed):
        return scores.masked_fill(~allowed, -torch.inf).softmax(-1)

    @staticmethod
    def loss(logits, labels, keep):
        log_p = logits.log_softmax(-1)
        entropy = -(log_p.exp() * log_p).sum(-1)
        surprise = F.nll_loss(log_p, labels, reduction="none")
        return ((surprise - 0.01 * entropy) * keep).sum() / keep.sum()


class Safe:
    attention = staticmethod(so.masked_softmax)

    @staticmethod
    def loss(logits, labels, keep):
        entropy = so.masked_mean(so.softmax_entropy(logits), keep)
        return so.cross_entropy(logits, labels, mask=keep) - 0.01 * entropy


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, allowed):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = self.attention(q @ k.mT * q.shape[-1] ** -0.5, allowed)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.loss = style.loss
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(style.attention) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, keep):
        allowed = keep[:, None, None, :].expand(-1, 1, LENGTH, -1).tril()
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = block(x, allowed)
        return self.loss(self.head(x).flatten(0, 1), tokens[:, 1:].flatten(), keep.flatten())


def make_step(style, device, fusion="off", compiled=False):
    torch.manual_seed(0)
    model = Transformer(style).to(device)
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), device=device)
    keep = (torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (BATCH, 1))).to(device)
    # With a rate of 0 every step does the same work on the same numbers.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    forward = torch.compile(model, fullgraph=True) if compiled else model

    def step():
        so.set_fusion(fusion)
        optimizer.zero_grad()
        loss = forward(tokens, keep)
        loss.backward()
        optimizer.step()
        return loss

    return step


def time_steps(device):
    steps = {
        "unsafe": make_step(Unsafe, device),
        "plain": make_step(Safe, device),
        "fused": make_step(Safe, device, fusion="on"),
        "unsafe, compiled": make_step(Unsafe, device, compiled=True),
        "safeops, compiled": make_step(Safe, device, compiled=True),
    }
    for step in steps.values():
        torch.testing.assert_close(step(), steps["unsafe"]())
    return harness.time_interleaved(steps, device, rounds=41)


def time_in_a_new_process(statement, runs, **variables):
    program = f"import time, torch\n{statement}\nprint(time.perf_counter() - start)"
    command, environment = [sys.executable, "-c", program], {**os.environ, **variables}
    seconds = [float(subprocess.check_output(command, env=environment)) for _ in range(runs)]
    median = statistics.median(seconds)
    return {"us": round(median * 1e6), "spread": round((max(seconds) - min(seconds)) / median, 3)}


def time_start_up(device):
    # As an installation does.
    compileall.compile_dir(so.__path__[0], quiet=1)
    start = "start = time.perf_counter()\n"
    first_calls = f"""{start}import safeops as so
x = torch.ones(8, 9, device={device!r}, requires_grad=True)
so.safe_sqrt(x).sum().backward()
so.masked_mean(x, x > 0, dim=1).sum().backward()
so.cross_entropy(x, x[:, 0].long()).backward()"""
    inductor = f"{start}torch.ones(1, device={device!r})\nimport torch._inductor.compile_fx"
    with tempfile.TemporaryDirectory() as cache:
        fused = {"SAFEOPS_FUSION": "on", "TORCHINDUCTOR_CACHE_DIR": cache}
        return {
            "`import safeops` after torch": time_in_a_new_process(f"{start}import safeops", 7),
            "three fused calls, empty cache": time_in_a_new_process(first_calls, 1, **fused),
            "three fused calls, later process": time_in_a_new_process(first_calls, 5, **fused),
            "importing Inductor alone": time_in_a_new_process(inductor, 5),
        }


def draw(name):
    rows = harness.read_rows(name)
    us = {row["code"]: float(row["us"]) for row in rows}
    steps, starts = ([r["code"] for r in rows if r["kind"] == kind] for kind in ("step", "start"))
    step_rows = [
        [code, f"{us[code] / 1000:.1f}", f"{us[code] / us['unsafe']:.2f}"] for code in steps
    ]
    harness.write_table(
        name,
        f"# A training step and start-up, {name.removeprefix('training-').upper()}\n\n"
        f"One AdamW step of a transformer with {LAYERS} layers of width {WIDTH}, on {BATCH} padded "
        f"sequences of {LENGTH} tokens out of {VOCABULARY}, with masked attention, a masked loss "
        "and an entropy bonus; float32, one thread. `python -m benchmarks.training` writes this "
        f"page.\n{harness.LEGEND}\n{harness.provenance(rows)}\n"
        + harness.markdown_table(["step", "ms", "share of unsafe"], step_rows)
        + "\n"
        + harness.markdown_table(["start-up", "ms"], [[c, f"{us[c] / 1000:.0f}"] for c in starts]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    harness.restart_without_page_faults()
    torch.set_num_threads(1)
    results = {"step": time_steps(device), "start": time_start_up(device)}
    rows = [
        {"kind": kind, "code": code, **timing, **harness.environment(device)}
        for kind, timings in results.items()
        for code, timing in timings.items()
    ]
    name = f"training-{torch.device(device).type}"
    harness.write_rows(name, rows)
    draw(name)
    print((harness.TABLES / f"{name}.md").read_text())


if __name__ == "__main__":
    main()
