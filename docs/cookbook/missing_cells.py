"""Regression on a table with missing cells, empty rows and a column near 2e16."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes
from torch import nn

import safeops as so


def set_up():
    """A model, and the diabetes table in its raw units, spoiled as exported tables are."""
    features, target = (
        torch.tensor(a).float() for a in load_diabetes(return_X_y=True, scaled=False)
    )
    record_number = 2e16 + 1e13 * torch.rand(len(features), 1)
    table = torch.cat([features, record_number], 1)
    table[torch.rand(table.shape) < 0.05] = torch.nan
    table[::40] = torch.nan
    model = nn.Sequential(nn.Linear(11, 16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))
    return model, table, (target - target.mean()) / target.std()


def torch_loss(prediction, target, keep):
    keep = keep & prediction.isfinite()
    return F.mse_loss(prediction[keep], target[keep])


def safe_loss(prediction, target, keep):
    return so.mse_loss(prediction, target, mask=keep & prediction.isfinite())


def standardize(table):
    return so.masked_standardize(table, table.isfinite(), dim=0)


def train(prepare, loss, seed):
    """The squared error on held-out rows. Predicting the mean scores about 1."""
    torch.manual_seed(seed)
    model, table, target = set_up()
    has_data = table.isfinite().any(1)
    inputs = prepare(table)
    held_out = torch.arange(len(table)) % 4 == 1
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(80):
        optimizer.zero_grad()
        loss(model(inputs), target, has_data & ~held_out).backward()
        optimizer.step()
    return so.mse_loss(model(inputs), target, mask=inputs.isfinite().all(1) & held_out).item()


def compare(seed=0):
    return {
        "raw table, torch loss": train(torch.clone, torch_loss, seed),
        "raw table, safe loss": train(torch.clone, safe_loss, seed),
        "nan_to_num": train(torch.nan_to_num, safe_loss, seed),
        "masked_standardize": train(standardize, safe_loss, seed),
    }


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
