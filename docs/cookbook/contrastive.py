"""A contrastive loss on batches that hold duplicates and a blank image."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import safeops as so


def torch_distances(embeddings):
    unit = embeddings / embeddings.norm(dim=1, keepdim=True)
    return (unit[:, None] - unit).square().sum(-1).sqrt()


def safe_distances(embeddings):
    unit = so.safe_normalize(embeddings)
    return so.safe_cdist(unit, unit)


def loss(distances, labels):
    """Pulls images of one digit together, and pushes the others at least 1 apart."""
    same = labels[:, None] == labels
    return so.masked_mean(distances**2, same) + so.masked_mean((1 - distances).relu() ** 2, ~same)


def set_up():
    """An encoder with no biases, and the digits, of which every 50th failed to load."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images[::50] = 0
    model = nn.Sequential(nn.Linear(64, 32, bias=False), nn.ReLU(), nn.Linear(32, 8, bias=False))
    return model, images.float() / 16, labels


def train(distances, seed):
    """The loss on held-out digits."""
    torch.manual_seed(seed)
    model, images, labels = set_up()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in torch.randint(1500, (150, 48)):  # drawn with replacement
        optimizer.zero_grad()
        loss(distances(model(images[batch])), labels[batch]).backward()
        optimizer.step()
    return loss(safe_distances(model(images[1500:])), labels[1500:]).item()


def compare(seed=0):
    torch.manual_seed(seed)
    model, images, labels = set_up()
    return {
        "before training": loss(safe_distances(model(images[1500:])), labels[1500:]).item(),
        "torch": train(torch_distances, seed),
        "safeops": train(safe_distances, seed),
    }


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
