"""The short losses of `docs/from-torch.md`, as the page has them, on inputs that torch fails."""

import math
import re
from math import inf, log
from pathlib import Path

import mpmath as mp
import pytest
import torch
import torch.nn.functional as F

import safeops as so

T = torch.tensor
PAGE = (Path(__file__).parents[2] / "docs" / "from-torch.md").read_text("utf-8")
ROWS = re.findall(r"^\| ([^|`]+) \| `(.+?)` \|", PAGE.partition("## Losses that take")[2], re.M)
TIME = T([1.0, 2, 3])
BIN = mp.exp(-200) - mp.exp(-201)

# task: (the names in its line, of which the first gets a gradient; the value; that gradient)
CASES = {
    # A perfect estimate, an ordinary one and a silent target.
    "SI-SDR or PSNR, in decibels": (
        {"error": T([0.0, 0.1, 1]), "signal": T([1.0, 1, 0])},
        5 * (149 * math.log10(2) + 1),
        [0, -50 / log(10), 0],
    ),
    # The last sample has no positive.
    "supervised contrastive loss": (
        {
            "scores": torch.full((3, 3), 1e4),
            "others": ~torch.eye(3, dtype=torch.bool),
            "positives": T([[0, 1, 0], [1, 0, 0], [0, 0, 0]]).bool(),
        },
        log(2),
        [0, -0.25, 0.25, -0.25, 0, 0.25, 0, 0, 0],
    ),
    "mixture density": (
        {"log_densities": T([[-300.0, -300, 0]]), "weights": T([[0, 0, -inf]])},
        300,
        [-0.5, -0.5, 0],
    ),
    # One frame with a banned class. The second target needs two frames.
    "CTC": (
        {"frames": T([[[0, 0, -inf]] * 2]), "text": T([1, 1, 2]), "lengths": ([1, 1], [1, 2])},
        log(2) / 2,
        [0.25, -0.25, 0, 0, 0, 0],
    ),
    "Cox partial likelihood": (
        {"risk": T([800.0, 800, 0]).double(), "at_risk": TIME[:, None] <= TIME, "event": TIME < 2},
        log(2),
        [-0.5, 0.5, 0],
    ),
    "log-mass of a discretised logistic": (
        {"upper": T(201.0), "lower": T(200.0)},
        mp.log(BIN),
        [mp.exp(-201) / BIN],
    ),
}


@pytest.mark.parametrize("task", CASES)
def test_value_and_gradient(task):
    assert [name for name, _ in ROWS] == list(CASES)
    names, value, gradient = CASES[task]
    first = next(iter(names))
    x = names[first].clone().requires_grad_()
    found = eval(dict(ROWS)[task], {"so": so, "F": F, "math": math, **names, first: x})
    assert found.item() == pytest.approx(float(value), rel=1e-6)
    slopes = torch.autograd.grad(found, x)[0].flatten().tolist()
    assert slopes == pytest.approx([float(g) for g in gradient], rel=1e-6, abs=1e-7)
