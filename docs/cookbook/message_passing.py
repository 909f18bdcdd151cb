"""Message passing over padded neighbour lists, trained to predict a direction for each node."""

import torch
import torch.nn.functional as F
from torch import nn

import safeops as so


def torch_mean(features, neighbours):
    real = (neighbours >= 0)[..., None]
    return (features[neighbours] * real).sum(1) / real.sum(1)


def mean_over_lists(features, neighbours):
    real = (neighbours >= 0)[..., None]
    return so.masked_mean(features[neighbours], real, dim=1)


def mean_over_edges(features, neighbours):
    receiver, slot = (neighbours >= 0).nonzero().T
    sender = neighbours[receiver, slot]
    return so.segment_mean(features[sender], receiver, len(features))


def acos_loss(prediction, target):
    return F.cosine_similarity(prediction, target).acos().mean()


def angle_loss(prediction, target):
    return so.angle_between(prediction, target).mean()


class Model(nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.mean = mean
        self.own, self.message = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, features, neighbours):
        return self.own(features) + self.mean(self.message(features), neighbours)


def draw_graph(nodes=200):
    """Each node has 0 to 4 neighbours, and should point along its own vector plus their mean."""
    features = torch.randn(nodes, 3)
    neighbours = torch.randint(nodes, (nodes, 4))
    neighbours[torch.arange(4) >= torch.randint(5, (nodes, 1))] = -1
    return features, neighbours, features + torch_mean(features, neighbours).nan_to_num()


def train(mean, loss, seed):
    """The mean error on a new graph, in degrees."""
    torch.manual_seed(seed)
    model = Model(mean)
    features, neighbours, target = draw_graph()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(250):
        optimizer.zero_grad()
        loss(model(features, neighbours), target).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.98
    features, neighbours, target = draw_graph()
    return angle_loss(model(features, neighbours), target).rad2deg().item()


def compare(seed=0):
    return {
        "sum / count, acos": train(torch_mean, acos_loss, seed),
        "masked_mean, acos": train(mean_over_lists, acos_loss, seed),
        "masked_mean, angle_between": train(mean_over_lists, angle_loss, seed),
        "segment_mean, angle_between": train(mean_over_edges, angle_loss, seed),
    }


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
