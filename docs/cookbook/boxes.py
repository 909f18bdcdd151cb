"""A detector's head that predicts boxes in pixels, under float16 autocast."""

import torch
from torch import nn

import safeops as so

SIDE = 640


def torch_loss(boxes, targets, real):
    low, high = boxes[..., :2], boxes[..., 2:]
    target_low, target_high = targets[..., :2], targets[..., 2:]
    common = area((high.minimum(target_high) - low.maximum(target_low)).relu())
    union = area(high - low) + area(target_high - target_low) - common
    hull = area(high.maximum(target_high) - low.minimum(target_low))
    giou = common / (union + 1e-7) - (hull - union) / (hull + 1e-7)
    return ((1 - giou) * real).sum() / real.sum()


def area(sides):
    return sides[..., 0] * sides[..., 1]


def safe_loss(boxes, targets, real):
    return so.box_iou_loss(boxes, targets, kind="giou", mask=real)


def draw_batch():
    """Features that encode four boxes for each image. Slots with no object hold zeros."""
    corners, sides = torch.rand(2, 16, 4, 2)
    boxes = torch.cat([0.4 * corners, 0.4 * corners + 0.2 + 0.4 * sides], -1)
    real = torch.rand(16, 4) < 0.7
    return 4 * (boxes - 0.4), (SIDE * boxes * real[..., None]).half(), real


def make_head():
    """It starts at a box in the middle of the image."""
    head = nn.Linear(4, 4)
    with torch.no_grad():
        head.weight.zero_()
        head.bias.copy_(torch.tensor([0.25, 0.25, 0.75, 0.75]))
    return head


def step(loss, head, features, targets, real):
    with torch.autocast("cpu", torch.float16):
        return loss(SIDE * head(features), targets, real)


def train(loss, seed):
    """The mean IoU of new boxes, or NaN if a loss was."""
    torch.manual_seed(seed)
    head = make_head()
    optimizer, scaler = torch.optim.Adam(head.parameters(), 0.01), torch.amp.GradScaler("cpu", 64)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, 100)
    for _ in range(100):
        optimizer.zero_grad()
        if (value := step(loss, head, *draw_batch())).isnan():
            return torch.nan
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    features, targets, real = draw_batch()
    return 1 - so.box_iou_loss(SIDE * head(features), targets, kind="iou", mask=real).item()


def compare(seed=0):
    return {"torch": train(torch_loss, seed), "safeops": train(safe_loss, seed)}


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
