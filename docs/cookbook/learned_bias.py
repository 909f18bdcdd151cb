"""A layer that computes (norm - bias) / norm on vectors, some zero and some very short."""

import torch
import torch.nn.functional as F
from torch import nn

import safeops as so


def clamped(vectors, bias):
    norm = vectors.norm(dim=-1).clamp(min=1e-20)
    return (norm - bias) / norm


def zero_at_the_pole(vectors, bias):
    norm = so.safe_norm(vectors, dim=-1)
    return so.safe_div(norm - bias, norm)


def bounded(vectors, bias):
    norm = so.safe_norm(vectors, dim=-1)
    return so.safe_div(norm - bias, norm, min_abs=0.1)


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.bias = nn.Parameter(torch.full((100,), 0.5))
        self.weight = nn.Parameter(torch.ones(100))

    def forward(self, vectors):
        return self.layer(vectors, self.bias) @ self.weight


def draw(batch):
    """Vectors of shape (batch, 100, 2), and how many of each 100 are longer than 0.3."""
    vectors = torch.randn(batch, 100, 2)
    kind = torch.rand(batch, 100, 1)
    vectors = vectors * torch.where(kind < 0.1, 1e-4, 1.0) * (kind > 0.05)
    return vectors, (vectors.norm(dim=-1) > 0.3).float().sum(1)


def train(layer, seed):
    """The squared error on new vectors, as a share of the variance of their targets."""
    torch.manual_seed(seed)
    model = Model(layer)
    optimizer = torch.optim.Adam(model.parameters(), 0.03, betas=(0.9, 0.9))
    for _ in range(300):
        vectors, target = draw(32)
        optimizer.zero_grad()
        F.mse_loss(model(vectors), target).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.99
    vectors, target = draw(500)
    return (F.mse_loss(model(vectors), target) / target.var()).item()


def compare(seed=0):
    return {
        "clamp at 1e-20": train(clamped, seed),
        "safe_div": train(zero_at_the_pole, seed),
        "safe_div, min_abs=0.1": train(bounded, seed),
    }


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
