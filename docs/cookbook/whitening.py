"""Classifying digits by covariance pooling, with more channels than positions."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import safeops as so


def torch_root(covariance):
    w, v = torch.linalg.eigh(covariance)
    return v * w.clamp(min=0).sqrt().unsqueeze(-2) @ v.mT


def safe_root(covariance):
    return so.safe_sqrtm(covariance)


class Model(nn.Module):
    """24 channels at nine positions, so the covariance has a rank of at most 8."""

    def __init__(self, root):
        super().__init__()
        self.features, self.head, self.root = nn.Conv2d(1, 24, 4, 2), nn.Linear(576, 10), root

    def forward(self, images):
        x = self.features(images).relu().flatten(2)
        x = x - x.mean(-1, keepdim=True)
        return self.head(self.root(x @ x.mT).flatten(1))


def set_up(root, seed=3):
    torch.manual_seed(seed)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    return Model(root), images, torch.tensor(digits.target)


def train(root, seed):
    """The accuracy on held-out digits. Guessing gets 0.1."""
    model, images, labels = set_up(root, seed)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for batch in torch.randint(1500, (120, 32)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        if model.features.weight.isnan().any():
            return torch.nan
    return (model(images[1500:]).argmax(1) == labels[1500:]).float().mean().item()


def compare(seed=3):
    return {"eigh": train(torch_root, seed), "safe_sqrtm": train(safe_root, seed)}


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
