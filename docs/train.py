"""Fits two Gaussians to readings, one of which lies far from both."""

import torch

if __name__ == "__main__":
    means = torch.tensor([-1.0, 1.0], requires_grad=True)
    optimizer = torch.optim.Adam([means])
    for reading in torch.tensor([0.5, -1.2, 0.9, 25.0, 1.1]):
        densities = (-0.5 * (reading - means) ** 2).exp()
        loss = -densities.sum().log()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
