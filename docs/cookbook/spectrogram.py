"""Learning a filter from log-magnitude spectrograms of a recording with digital silence."""

import torch
import torch.nn.functional as F

import safeops as so


def stft(audio):
    return torch.stft(audio, 64, 32, window=torch.hann_window(64), return_complex=True)


def torch_loss(output, target):
    return F.l1_loss(stft(output).abs().log(), stft(target).abs().log())


def safe_loss(output, target):
    output, target = so.safe_abs(stft(output)), so.safe_abs(stft(target))
    return so.l1_loss(so.safe_log(output), so.safe_log(target), mask=target > 0)


def set_up():
    """Filter taps to learn, noise with a silent gap, and that noise through the true filter."""
    audio = torch.randn(1, 2048)
    audio[:, 512:1024] = 0
    taps = torch.tensor([[[0.1, 0.0, 0.0]]], requires_grad=True)
    return taps, audio, F.conv1d(audio, torch.tensor([[[1.0, 0.5, 0.25]]]))


def train(loss, seed):
    """The mean error over the bins that hold sound, in decibels. It starts near 20."""
    torch.manual_seed(seed)
    taps, audio, target = set_up()
    optimizer = torch.optim.Adam([taps], 0.03)
    for _ in range(150):
        optimizer.zero_grad()
        loss(F.conv1d(audio, taps), target).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.99
    return 8.686 * safe_loss(F.conv1d(audio, taps), target).item()


def compare(seed=0):
    return {"torch": train(torch_loss, seed), "safeops": train(safe_loss, seed)}


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
