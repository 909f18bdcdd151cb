"""A VAE with a learned variance for each feature, on data where one feature is always 0."""

import torch
from torch import nn

import safeops as so

FEATURES, LATENT = 6, 2


def torch_loss(data, fitted, log_var, z_mean, z_log_var):
    misfit = 0.5 * (log_var + (data - fitted).square() / log_var.exp())
    kl = 0.5 * (z_mean.square() + z_log_var.exp() - 1 - z_log_var)
    return misfit.mean() + kl.sum(-1).mean() / FEATURES


def safe_loss(data, fitted, log_var, z_mean, z_log_var):
    misfit = so.gaussian_nll_loss(fitted, data, log_var=log_var)
    return misfit + so.normal_kl(z_mean, z_log_var).sum(-1).mean() / FEATURES


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(FEATURES, 2 * LATENT), nn.Linear(LATENT, FEATURES)
        self.log_var = nn.Parameter(torch.zeros(FEATURES))
        self.decoder.bias.data = torch.tensor([-5.0, *[2.0] * (FEATURES - 1)])

    def forward(self, data):
        z_mean, z_log_var = self.encoder(data - 2).chunk(2, -1)
        z = z_mean + torch.randn_like(z_mean) * (z_log_var / 2).exp()
        # Intensities aren't negative. This also lets the blank feature be fitted exactly.
        return self.decoder(z).relu(), self.log_var, z_mean, z_log_var


def draw_data():
    data = 2 + 0.4 * torch.randn(256, LATENT) @ torch.randn(LATENT, FEATURES).sign()
    data = (data + 0.05 * torch.randn_like(data)).relu()
    return data.index_fill(1, torch.tensor(0), 0)


def train(loss, seed):
    """The squared error as a share of the data's variance, and the blank feature's log-variance."""
    torch.manual_seed(seed)
    model, data = Vae(), draw_data()
    # The variances' high rate brings on in 300 steps what otherwise takes many thousands.
    layers = [*model.encoder.parameters(), *model.decoder.parameters()]
    optimizer = torch.optim.Adam([{"params": layers}, {"params": model.log_var, "lr": 0.5}], 0.02)
    for _ in range(300):
        optimizer.zero_grad()
        if (value := loss(data, *model(data))).isnan():
            return torch.nan, torch.nan
        value.backward()
        so.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    error = (model(data)[0] - data).square().mean() / data.var(0).mean()
    return error.item(), model.log_var[0].item()


def compare(seed=0):
    error, log_var = train(safe_loss, seed)
    naive = train(torch_loss, seed)[0]
    return {"torch, error": naive, "safeops, error": error, "safeops, log-variance": log_var}


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
