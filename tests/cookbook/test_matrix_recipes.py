"""The recipes for matrices and rotations are titled with the error that torch raises."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F

from docs.cookbook import alignment, fid, gaussian_process, whitening


def pooling_loss():
    model, images, labels = whitening.set_up(whitening.torch_root)
    return F.cross_entropy(model(images[:32]), labels[:32])


def alignment_loss():
    pose, target = alignment.set_up()
    return alignment.torch_loss(alignment.torch_rotation(pose), target)


def process_loss():
    return gaussian_process.loss(torch.linalg.cholesky, *gaussian_process.set_up())


@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.parametrize(
    ("recipe", "loss"),
    [(whitening, pooling_loss), (alignment, alignment_loss), (gaussian_process, process_loss)],
)
def test_the_title_is_the_error(recipe, loss):
    page = Path(recipe.__file__).with_suffix(".md").read_text("utf-8")
    title = re.escape(page.splitlines()[0].removeprefix("# "))
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match=title):
        loss().backward()


@pytest.mark.parametrize("samples", [500, 20])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-9)])
def test_fid_agrees_with_scipy(samples, dtype, tolerance):
    x, y = (torch.randn(samples, 64) @ torch.randn(64, 64) / 8 for _ in range(2))
    a, b = (z.double().numpy() for z in (x, y))
    want = np.square(a.mean(0) - b.mean(0)).sum() + np.cov(a.T).trace() + np.cov(b.T).trace()
    # The roots of the eigenvalues of cov(a) @ cov(b), without SciPy's noise in their null space.
    want -= 2 * scipy.linalg.svdvals((a - a.mean(0)) @ (b - b.mean(0)).T).sum() / (samples - 1)
    got = fid.distance(x.to(dtype), y.to(dtype))
    assert got.item() == pytest.approx(want, rel=tolerance)
