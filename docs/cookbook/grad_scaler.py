"""Training in float16 with GradScaler, through a normalisation whose epsilon rounds to 0."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import safeops as so


def torch_rms_norm(x):
    return x / (x * x + 1e-8).mean(-1, keepdim=True).sqrt()


def safe_rms_norm(x):
    return so.safe_div(x, so.safe_rms(x, -1, keepdim=True))


class Model(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm
        self.embed, self.head = nn.Linear(8, 8, bias=False), nn.Linear(64, 10)

    def forward(self, columns):
        return self.head(self.norm(self.embed(columns)).flatten(1))


def load():
    """The digits as sequences of 8 columns. The outer ones are mostly blank."""
    digits = load_digits()
    return torch.tensor(digits.images, dtype=torch.float32).mT / 16, torch.tensor(digits.target)


def loss(model, columns, labels):
    with torch.autocast("cpu", torch.float16):
        return F.cross_entropy(model(columns), labels)


def train(norm, seed):
    """The loss on held-out digits, where guessing scores 2.3, and the scaler's last scale."""
    torch.manual_seed(seed)
    model, (columns, labels) = Model(norm), load()
    held_out, seen = torch.randperm(len(labels)).tensor_split([300])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    for batch in seen.repeat(3).split(32):
        optimizer.zero_grad()
        scaler.scale(loss(model, columns[batch], labels[batch])).backward()
        scaler.step(optimizer)
        scaler.update()
    return loss(model, columns[held_out], labels[held_out]).item(), scaler.get_scale()


def compare(seed=0):
    results = {}
    for name, norm in ("torch", torch_rms_norm), ("safeops", safe_rms_norm):
        results[f"{name}, loss"], results[f"{name}, scale"] = train(norm, seed)
    return results


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
