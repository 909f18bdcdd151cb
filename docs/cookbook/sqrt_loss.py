"""Denoising digits with a loss that compares square roots."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import safeops as so


def torch_loss(output, label):
    d = torch.sqrt(output.relu() + 1e-10) - torch.sqrt(label + 1e-10)
    return torch.mean(d**2 + 10 * d**4)


def safe_loss_after_relu(output, label):
    return so.sqrt_diff_loss(output.relu(), label, quartic=10)


def safe_loss(output, label):
    return so.sqrt_diff_loss(output, label, quartic=10)


def capped_loss(output, label):
    return so.sqrt_diff_loss(output, label, quartic=10, max_slope=10)


def set_up():
    """A model, noisy digits, and labels whose background was subtracted a little too well."""
    clean = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    return model, torch.poisson(30 * clean) / 30, clean - 1e-4


def train(loss, seed):
    """The squared error on held-out digits, as a share of the mean digit's."""
    torch.manual_seed(seed)
    model, noisy, labels = set_up()
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for batch in torch.randint(1500, (400, 32)):
        optimizer.zero_grad()
        loss(model(noisy[batch]), labels[batch]).backward()
        optimizer.step()
    error = model(noisy[1500:]).relu() - labels[1500:]
    return (error.square().mean() / labels[1500:].var(0).mean()).item()


def compare(seed=0):
    return {
        "torch": train(torch_loss, seed),
        "safeops, after the ReLU": train(safe_loss_after_relu, seed),
        "safeops": train(safe_loss, seed),
        "safeops, max_slope=10": train(capped_loss, seed),
    }


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
