"""A convolution that compares patches with its filters through one of eight kernels."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import safeops as so

GAMMA = 0.05

# Each takes patches x and filters w, and reduces the last axis.
TORCH_KERNELS = {
    # torch needs the results of sqrt and exp for backward, so `+= bias` must get a copy.
    "euclidean": lambda x, w: (x - w).square().sum(-1).sqrt().clone(),
    "rbf": lambda x, w: torch.exp(-GAMMA * (x - w).square().sum(-1).sqrt()).clone(),
    "sigmoid": lambda x, w: 1 / (1 + torch.exp((x - w).sum(-1))),
}

KERNELS = {
    "linear": lambda x, w: (x * w).sum(-1),
    "manhattan": lambda x, w: so.safe_norm(x - w, 1, -1),
    "euclidean": lambda x, w: so.safe_norm(x - w, 2, -1),
    "polynomial": lambda x, w: so.safe_pow((x * w).sum(-1) + 1, 2),
    "gaussian": lambda x, w: so.safe_exp(-(GAMMA**2) * (x - w).square().sum(-1)),
    "rbf": lambda x, w: so.safe_exp(-GAMMA * so.safe_norm(x - w, 2, -1)),
    "bessel": lambda x, w: torch.i0(x - w).sum(-1),
    "sigmoid": lambda x, w: so.stable_sigmoid(-(x - w).sum(-1)),
}


def rbf_with_sign_error(x, w):
    return so.safe_exp(GAMMA * so.safe_sqrt(-(x - w).square().sum(-1)))


class Kervolution(nn.Module):
    def __init__(self, kernel, filters):
        super().__init__()
        self.kernel = kernel
        self.weight = nn.Parameter(filters.clone())  # (out, in, height, width)
        self.bias = nn.Parameter(torch.zeros(len(filters)))

    def forward(self, images):
        size = self.weight.shape[2:]
        patches = F.unfold(images, size).mT  # (batch, positions, in * height * width)
        output = self.kernel(patches[:, :, None], self.weight.flatten(1))
        output += self.bias
        return output.mT.unflatten(2, (images.shape[2] - size[0] + 1, -1))


def set_up(kernel):
    """A classifier, and the digits with their raw pixels, from 0 to 16."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None]
    # The filters start as patches of the data, from the faintest to the brightest.
    patches = F.unfold(images[:8], 3).mT.flatten(0, 1)
    filters = patches[patches.sum(1).argsort(stable=True)[::41]].view(8, 1, 3, 3)
    model = nn.Sequential(
        Kervolution(kernel, filters), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8 * 36, 10)
    )
    return model, images, torch.tensor(digits.target)


def train(kernel, seed):
    """The accuracy on held-out digits, or NaN if a weight is."""
    torch.manual_seed(seed)
    model, images, labels = set_up(kernel)
    held_out = torch.arange(len(images)) % 6 == 5
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in (~held_out).nonzero()[:, 0].repeat(2).split(32):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        if model[0].weight.isnan().any():
            return torch.nan
    with torch.no_grad():
        return (model.eval()(images[held_out]).argmax(1) == labels[held_out]).float().mean().item()


def compare(seed=0):
    return {
        **{f"torch, {name}": train(kernel, seed) for name, kernel in TORCH_KERNELS.items()},
        **{f"safeops, {name}": train(kernel, seed) for name, kernel in KERNELS.items()},
        "safeops, rbf with the sign error": train(rbf_with_sign_error, seed),
    }


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
