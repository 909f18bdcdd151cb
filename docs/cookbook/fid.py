"""Training a generator on the Fréchet distance, with fewer samples than features."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import safeops as so


def torch_root(covariance):
    w, v = torch.linalg.eigh(covariance)
    return v * w.abs().sqrt() @ v.mT


def distance(x, y, sqrtm=so.safe_sqrtm):
    a, b = x.T.cov(), y.T.cov()
    root = sqrtm(a)
    overlap = sqrtm(root @ b @ root).trace()
    return (x.mean(0) - y.mean(0)).square().sum() + a.trace() + b.trace() - 2 * overlap


def train(sqrtm, seed, steps=60):
    """The distance between all the digits and as many samples."""
    torch.manual_seed(seed)
    digits = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    generator = nn.Linear(16, 64)
    optimizer = torch.optim.Adam(generator.parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        distance(digits, generator(torch.randn(48, 16)), sqrtm).backward()
        optimizer.step()
        if generator.weight.isnan().any():
            return torch.nan
    return distance(digits, generator(torch.randn(len(digits), 16))).item()


def compare(seed=0):
    return {
        "eigh": train(torch_root, seed),
        "safe_sqrtm, before training": train(so.safe_sqrtm, seed, steps=0),
        "safe_sqrtm": train(so.safe_sqrtm, seed),
    }


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
