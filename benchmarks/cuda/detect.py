"""What `detect` costs a healthy step on a GPU, and what it says of a fault there.

`scripts/check-gpu` runs this, and it writes detect.txt.
"""

import argparse
import contextlib
import statistics
import time
from pathlib import Path

import torch

import safeops as so

from .. import diagnosis


def cost(make_step, device, steps=10, pairs=5):
    step, synchronize = make_step(device), torch.get_device_module(device).synchronize

    def seconds(context):
        with context():
            step(), step(), synchronize()
            start = time.perf_counter()
            for _ in range(steps):
                step()
            synchronize()
            return time.perf_counter() - start

    return statistics.median(
        seconds(so.detect) / seconds(contextlib.nullcontext) for _ in range(pairs)
    )


def report(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model.to(device)
    x, weights = torch.randn(4, 8, device=device), iter([1.0, 1.0, 0.0])
    step = diagnosis.training_step(
        model.parameters(), lambda: (model(x).square().mean() * next(weights)).sqrt()
    )
    with so.detect(on_fault="skip") as run:
        step(), step(), step()
    (found,) = run.reports
    if (found.op, found.step, found.verified) != ("sqrt", 2, True):
        raise AssertionError(f"detect was wrong about this step:\n{found}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    steps = {"transformer": diagnosis.transformer, "Gaussian policy": diagnosis.gaussian_policy}
    lines = [f"{name}: {cost(make, options.device):.2f} times" for name, make in steps.items()]
    text = "\n".join(["A healthy step under detect", *lines, "", str(report(options.device)), ""])
    (options.out / "detect.txt").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
