"""Causal attention over digits, read row by row and padded on the left."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import safeops as so


def torch_weights(scores, allowed):
    return scores.masked_fill(~allowed, -torch.inf).softmax(-1)


def safe_weights(scores, allowed):
    return so.masked_softmax(scores, allowed)


class Model(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = weights
        self.project, self.head = nn.Linear(8, 3 * 16), nn.Linear(8 * 16, 10)

    def forward(self, rows, real):
        query, key, value = self.project(rows).chunk(3, -1)
        # A padded position on the left may look neither ahead nor at padding: at nothing.
        allowed = torch.ones(8, 8, dtype=torch.bool).tril() & real[:, None, :]
        return self.head((self.weights(query @ key.mT / 4, allowed) @ value).flatten(1))


def load():
    """The digits as sequences of 8 rows, of which the first 0, 1 or 2 are padding."""
    digits = load_digits()
    real = torch.arange(8) >= torch.randint(3, (len(digits.images), 1))
    rows = torch.tensor(digits.images, dtype=torch.float32) / 16 * real[..., None]
    return rows, real, torch.tensor(digits.target)


def train(weights, seed):
    """The cross-entropy on held-out digits. Guessing scores 2.3."""
    torch.manual_seed(seed)
    model, (rows, real, labels) = Model(weights), load()
    held_out, seen = torch.randperm(len(rows)).tensor_split([300])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for batch in seen.repeat(8).split(64):
        optimizer.zero_grad()
        F.cross_entropy(model(rows[batch], real[batch]), labels[batch]).backward()
        optimizer.step()
    return F.cross_entropy(model(rows[held_out], real[held_out]), labels[held_out]).item()


def compare(seed=0):
    return {
        "masked_fill, softmax": train(torch_weights, seed),
        "masked_softmax": train(safe_weights, seed),
    }


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
