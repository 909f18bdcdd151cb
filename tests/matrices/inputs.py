"""Matrices as programs make them, with the rounding that this leaves."""

import torch


def covariance(samples, units, dtype=torch.float32, mean=0.0):
    """Of correlated features, one for each of `units`."""
    n = len(units)
    x = (torch.randn(samples, n) @ (torch.eye(n) + 0.3 * torch.randn(n, n) / n**0.5) + mean) * units
    x = (x / samples**0.5).to(dtype)
    return x.T @ x


def kernel(x, z=None):
    return (-((x[:, None] - (x if z is None else z)) ** 2) / 2).exp()


def posterior(last, seen=10, noise=0.0):
    """Of a Gaussian process. Up to 5, where the data lie, its variances are mostly rounding."""
    seen, asked = torch.linspace(0, 5, seen), torch.linspace(0, last, 100)
    factor = torch.linalg.cholesky(kernel(seen) + noise * torch.eye(len(seen)))
    half = torch.linalg.solve_triangular(factor, kernel(seen, asked), upper=False)
    return kernel(asked) - half.T @ half
