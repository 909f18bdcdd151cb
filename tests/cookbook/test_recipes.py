"""In each recipe the original fails and the mended code learns, as its page says."""

import importlib
import math
import re
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import safeops as so
from docs.cookbook import contrastive, kervolution, message_passing, missing_cells, sqrt_loss

COOKBOOK = Path(kervolution.__file__).parent
RECIPES = sorted(file.stem for file in COOKBOOK.glob("*.py"))
NAN = None


def below(limit):
    return -math.inf, limit


def above(limit):
    return limit, math.inf


# Each limit lies well outside the range of eight seeds, and far from a model that learns nothing.
EXPECTED = {
    "alignment": {
        "svd, acos": NAN,
        "nearest_rotation, acos": NAN,
        "nearest_rotation, rotation_angle": below(1e-5),
    },
    "fid": {"eigh": NAN, "safe_sqrtm, before training": above(3), "safe_sqrtm": below(1.5)},
    "gaussian_process": {
        "cholesky": NAN,
        "safe_cholesky, before training": above(0.2),
        "safe_cholesky": below(0.01),
    },
    "whitening": {"eigh": NAN, "safe_sqrtm": above(0.75)},
    "attention": {"masked_fill, softmax": NAN, "masked_softmax": below(0.5)},
    "boxes": {"torch": NAN, "safeops": above(0.7)},
    "contrastive": {"before training": above(0.35), "torch": NAN, "safeops": below(0.32)},
    "grad_scaler": {
        "torch, loss": NAN,
        "torch, scale": below(1e-20),
        "safeops, loss": below(0.5),
        "safeops, scale": (2**8, 2**20),
    },
    "grpo": {"torch": NAN, "safeops": above(0.9)},
    "kervolution": {
        **{f"torch, {name}": NAN for name in ("euclidean", "rbf", "sigmoid")},
        **{f"safeops, {name}": above(0.8) for name in kervolution.KERNELS},
        "safeops, rbf with the sign error": below(0.2),
    },
    "learned_bias": {
        "clamp at 1e-20": NAN,
        "safe_div": above(10),
        "safe_div, min_abs=0.1": below(0.6),
    },
    "message_passing": {
        "sum / count, acos": NAN,
        "masked_mean, acos": NAN,
        "masked_mean, angle_between": below(0.05),
        "segment_mean, angle_between": below(0.05),
    },
    "missing_cells": {
        "raw table, torch loss": NAN,
        "raw table, safe loss": NAN,
        "nan_to_num": above(1e20),
        "masked_standardize": below(0.7),
    },
    "policy_gradient": {"torch": NAN, "safeops": above(0.9)},
    "spectrogram": {"torch": NAN, "safeops": below(1)},
    "sqrt_loss": {
        "torch": NAN,
        "safeops, after the ReLU": below(0.6),
        "safeops": below(0.4),
        "safeops, max_slope=10": below(0.25),
    },
    "vae": {
        "torch, error": NAN,
        "safeops, error": below(0.35),
        "safeops, log-variance": below(-104),
    },
    "where": {"where": NAN, "where over safe_pow": below(2), "piecewise": below(2)},
}


def blocks(recipe, language):
    page = (COOKBOOK / f"{recipe}.md").read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def surprises(results, expected):
    assert list(results) == list(expected)
    return {name: got for name, got in results.items() if not meets(got, expected[name])}


def meets(result, limits):
    return math.isnan(result) if limits is NAN else limits[0] < result < limits[1]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_original_fails_and_the_fix_learns(recipe):
    results = importlib.import_module(f"docs.cookbook.{recipe}").compare()
    assert not surprises(results, EXPECTED[recipe])


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_page_shows_such_a_run(recipe):
    (output,) = blocks(recipe, "text")
    rows = (line.rsplit(maxsplit=1) for line in output.splitlines())
    assert not surprises({name: float(result) for name, result in rows}, EXPECTED[recipe])


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_page_quotes_its_file(recipe):
    source = (COOKBOOK / f"{recipe}.py").read_text(encoding="utf-8")
    excerpts = [part for block in blocks(recipe, "python") for part in block.split("\n\n\n")]
    assert excerpts
    for excerpt in excerpts:
        assert any(textwrap.indent(excerpt, " " * n) in source for n in (0, 4, 8)), excerpt


def missing_cells_loss():
    model, table, target = missing_cells.set_up()
    return missing_cells.torch_loss(model(table), target, table.isfinite().any(1))


def sqrt_loss_loss():
    model, noisy, labels = sqrt_loss.set_up()
    return sqrt_loss.torch_loss(model(noisy), labels)


def message_passing_loss():
    features, neighbours, target = message_passing.draw_graph()
    model = message_passing.Model(message_passing.torch_mean)
    return message_passing.acos_loss(model(features, neighbours), target)


def kervolution_loss():
    model, images, labels = kervolution.set_up(kervolution.TORCH_KERNELS["sigmoid"])
    return F.cross_entropy(model(images[:32]), labels[:32])


def contrastive_loss():
    model, images, labels = contrastive.set_up()
    return contrastive.loss(contrastive.torch_distances(model(images[1:48])), labels[1:48])


@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.parametrize(
    "loss",
    [missing_cells_loss, sqrt_loss_loss, message_passing_loss, kervolution_loss, contrastive_loss],
)
def test_the_title_is_the_error_that_torch_raises(loss):
    page = COOKBOOK / f"{loss.__name__.removesuffix('_loss')}.md"
    message = re.match(r"# (Function '\w+' returned nan values)", page.read_text("utf-8"))[1]
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match=message):
        loss().backward()


@pytest.mark.parametrize("name", kervolution.KERNELS)
def test_a_kernel_trains_its_filters_and_meets_no_edge(name):
    model, images, labels = kervolution.set_up(kervolution.KERNELS[name])
    with so.watch(strict=True):
        so.guard(lambda: F.cross_entropy(model(images[:32]), labels[:32]))
    assert model[0].weight.grad.abs().max() > 1e-4


@pytest.mark.parametrize("name", kervolution.TORCH_KERNELS)
def test_a_mended_kernel_has_the_values_of_its_original(name):
    x, w = 16 * torch.rand(2, 50, 9)
    torch.testing.assert_close(
        kervolution.KERNELS[name](x, w), kervolution.TORCH_KERNELS[name](x, w)
    )
