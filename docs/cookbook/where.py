"""Fitting a colour matrix through the sRGB curve, which has two branches."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_image
from torch import nn

import safeops as so


def torch_srgb(x):
    return torch.where(x > 0.0031308, 1.055 * x ** (1 / 2.4) - 0.055, 12.92 * x)


def safe_branch_srgb(x):
    return torch.where(x > 0.0031308, 1.055 * so.safe_pow(x, 1 / 2.4) - 0.055, 12.92 * x)


def piecewise_srgb(x):
    return so.piecewise(
        x > 0.0031308, lambda x: 1.055 * x ** (1 / 2.4) - 0.055, lambda x: 12.92 * x, x
    )


def set_up():
    """A colour matrix, a photograph as a sensor with crosstalk sees it, and the photograph."""
    photograph = torch.tensor(load_sample_image("flower.jpg")[::16, ::16]).flatten(0, 1) / 255
    light = torch.where(
        photograph > 0.04045, ((photograph + 0.055) / 1.055) ** 2.4, photograph / 12.92
    )
    return nn.Linear(3, 3, bias=False), light @ (0.7 * torch.eye(3) + 0.1), photograph


def train(srgb, seed):
    """The mean error, in levels of 255."""
    torch.manual_seed(seed)
    model, raw, photograph = set_up()
    optimizer = torch.optim.Adam(model.parameters(), 0.1, betas=(0.9, 0.9))
    for _ in range(300):
        optimizer.zero_grad()
        F.mse_loss(srgb(model(raw)), photograph).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.99
    return 255 * F.l1_loss(srgb(model(raw)), photograph).item()


def compare(seed=0):
    return {
        "where": train(torch_srgb, seed),
        "where over safe_pow": train(safe_branch_srgb, seed),
        "piecewise": train(piecewise_srgb, seed),
    }


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
