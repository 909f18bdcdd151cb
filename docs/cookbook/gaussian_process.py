"""Fitting the length scale of a Gaussian process with no noise, and inputs that nearly repeat."""

import torch
from torch.distributions import MultivariateNormal

import safeops as so


def kernel(x, z, log_length):
    return (-0.5 * ((x[:, None] - z) / log_length.exp()).square()).exp()


def loss(cholesky, x, y, log_length):
    factor = cholesky(kernel(x, x, log_length))
    return -MultivariateNormal(torch.zeros_like(y), scale_tril=factor).log_prob(y)


def set_up():
    """Twelve inputs that are each there twice, 1e-6 apart; their values; a scale far too short."""
    x = torch.linspace(0, 6, 12) + 0.1 * torch.randn(12)
    x = torch.cat([x, x + 1e-6])
    return x, (2 * x).sin(), torch.tensor(-2.0, requires_grad=True)


def train(cholesky, seed, steps=60):
    """The root mean square error between the inputs. Predicting 0 gets 0.7."""
    torch.manual_seed(seed)
    x, y, log_length = set_up()
    optimizer = torch.optim.Adam([log_length], 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        try:
            loss(cholesky, x, y, log_length).backward()
        except torch.linalg.LinAlgError:
            return torch.nan
        optimizer.step()
    between = torch.linspace(0.3, 5.7, 100)
    weights = torch.cholesky_solve(y[:, None], cholesky(kernel(x, x, log_length)))[:, 0]
    return so.rmse_loss(kernel(between, x, log_length) @ weights, (2 * between).sin()).item()


def compare(seed=0):
    return {
        "cholesky": train(torch.linalg.cholesky, seed),
        "safe_cholesky, before training": train(so.safe_cholesky, seed, steps=0),
        "safe_cholesky": train(so.safe_cholesky, seed),
    }


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
