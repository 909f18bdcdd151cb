"""Aligning two point clouds, from the identity to a perfect fit."""

import torch

import safeops as so


def torch_rotation(m):
    u, _, vh = torch.linalg.svd(m)
    return u @ vh


def torch_loss(rotation, target):
    return (((rotation.mT @ target).trace() - 1) / 2).acos().square()


def safe_loss(rotation, target):
    return so.rotation_angle(rotation, target, squared=True)


def set_up():
    """A pose to learn, and the rotation that takes a cloud of points to its turned copy."""
    points = torch.randn(100, 3)
    turned = points @ so.rotvec_to_matrix(torch.tensor([0.5, -1.0, 0.8])).mT
    return torch.eye(3, requires_grad=True), so.nearest_rotation(turned.mT @ points)


def train(project, loss, seed):
    """The angle that is left, in radians. It starts at 1.37."""
    torch.manual_seed(seed)
    pose, target = set_up()
    optimizer = torch.optim.SGD([pose], 0.3)
    for _ in range(100):
        optimizer.zero_grad()
        loss(project(pose), target).backward()
        optimizer.step()
        if pose.isnan().any():
            return torch.nan
    return so.rotation_angle(project(pose), target).item()


def compare(seed=0):
    return {
        "svd, acos": train(torch_rotation, torch_loss, seed),
        "nearest_rotation, acos": train(so.nearest_rotation, torch_loss, seed),
        "nearest_rotation, rotation_angle": train(so.nearest_rotation, safe_loss, seed),
    }


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
