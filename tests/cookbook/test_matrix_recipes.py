"""The recipes for matrices and rotations are titled with the error that torch raises."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from docs.cookbook import alignment, gaussian_process, whitening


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
