"""Trains a small network to denoise low-light photographs, once in plain torch and once safely.

Photon noise grows with the square root of brightness, so the loss compares square roots.

The photographs, china.jpg by danielbuechele and flower.jpg by vultilion, come from Flickr under
CC BY 2.0 by way of scikit-learn. They are resized and cropped here, and noise is added.
"""

import argparse
from typing import NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_images
from torch import nn
from tqdm import tqdm

import safeops as so

PHOTONS, PATCH, BATCH, HELD_OUT_COLUMNS = 30, 32, 16, 96
CREDIT = "Photographs by danielbuechele and vultilion (Flickr, CC BY 2.0), resized and cropped."


def torch_loss(y_pred, y_true):
    d = torch.sqrt(y_true + 1e-10) - torch.sqrt(y_pred + 1e-10)
    return torch.mean(d**2 + 10 * d**4)


def safe_loss(y_pred, y_true):
    return so.sqrt_diff_loss(y_pred, y_true, quartic=10)


class Run(NamedTuple):
    model: nn.Module
    losses: list
    failure: str | None


def load_photographs(device):
    """The parts to train on and to hold out, in linear light at half size."""
    pixels = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    light = (pixels.permute(0, 3, 1, 2) / 255) ** 2.2
    # Bicubic resizing overshoots at sharp edges, which leaves some values slightly below 0.
    half = F.interpolate(light, scale_factor=0.5, mode="bicubic", antialias=True)
    half = half.contiguous().to(device)
    return half[..., HELD_OUT_COLUMNS:], half[..., :HELD_OUT_COLUMNS]


def add_noise(clean):
    return torch.poisson(clean.clamp_min(0) * PHOTONS) / PHOTONS


def draw_patches(images):
    count, _, height, width = images.shape
    corners = [torch.randint(n, (BATCH,)).tolist() for n in (count, height - PATCH, width - PATCH)]
    return torch.stack(
        [images[i, :, y : y + PATCH, x : x + PATCH] for i, y, x in zip(*corners, strict=True)]
    )


class Denoiser(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.correction = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 3, 3, padding=1),
        )

    def forward(self, noisy):
        return F.relu(noisy + self.correction(noisy))


def train(name, loss_function, images, steps):
    torch.manual_seed(0)
    model = Denoiser().to(images.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    with tqdm(range(1, steps + 1), desc=name, disable=None) as progress:
        for step in progress:
            clean = draw_patches(images)
            noisy = add_noise(clean)
            optimizer.zero_grad()
            try:
                # `loss.backward()`, but it stops at a NaN and says which line made it.
                loss = so.guard(lambda noisy=noisy, clean=clean: loss_function(model(noisy), clean))
            except so.NonFiniteError as error:
                return Run(model, losses, f"turned NaN at step {step}.\n{error.report}")
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
    return Run(model, losses, None)


def choose_fusion(device):
    try:
        so.set_fusion("on")
        safe_loss(torch.ones(2, device=device), torch.ones(2, device=device))
    except RuntimeError as error:
        print(f"{error}\nRunning on the plain path instead.")
        so.set_fusion("off")
        return "plain"
    return "fused"


def save_picture(file, runs, noisy_loss, images):
    figure = Figure(figsize=(14, 4.4), layout="constrained")
    curve, *panels = figure.subplots(1, 4, width_ratios=[1.6, 1, 1, 1])
    for (name, run), colour in zip(runs.items(), ("tab:red", "tab:blue"), strict=True):
        curve.semilogy(range(1, len(run.losses) + 1), run.losses, colour, lw=0.8, label=name)
        if run.failure:
            step = len(run.losses) + 1
            curve.lines[-1].set_label(f"{name}: NaN at step {step}")
            curve.axvline(step, color=colour)
    curve.axhline(noisy_loss, color="grey", ls="--", label="noisy input, held out")
    curve.set(xlabel="step", ylabel="training loss")
    curve.legend()
    for panel, (title, batch) in zip(panels, images.items(), strict=True):
        side_by_side = torch.cat(list(batch), -1).permute(1, 2, 0)
        panel.imshow((side_by_side.clamp(0, 1) ** (1 / 2.2)).cpu().numpy())
        panel.set_title(f"{title}, held out")
        panel.set_axis_off()
    figure.supxlabel(CREDIT, fontsize="small")
    figure.savefig(file, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--picture", default="denoise.png")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    training, clean = load_photographs(device)
    print(f"{(training < 0).float().mean():.1%} of the labels are slightly below 0 after resizing.")
    print("Compiling the fused kernels; the first time takes a while.")
    print(f"Training on {device}, on the {choose_fusion(device)} path.")

    runs = {}
    for name, loss_function in (("torch formula", torch_loss), ("safeops", safe_loss)):
        runs[name] = run = train(name, loss_function, training, options.steps)
        print(f"\n{name}: {run.failure or f'finite for all {options.steps} steps.'}\n")

    noisy = add_noise(clean)
    with torch.no_grad():
        denoised = runs["safeops"].model(noisy)
        before, after = (safe_loss(images, clean).item() for images in (noisy, denoised))
    print(f"Held-out loss: {before:.4f} for the noisy input, {after:.4f} denoised.")
    save_picture(
        options.picture, runs, before, {"noisy": noisy, "denoised": denoised, "clean": clean}
    )
    print(f"Saved {options.picture}.")
    return runs, before, after


if __name__ == "__main__":
    main()
