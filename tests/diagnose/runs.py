"""Whole training runs that fail in plain torch. With `mended`, each follows the advice it must get.

The runs and their verdicts are model-labelled.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

import safeops as so

from .support import train_with

RUNS = {}


def run(cause, says, rule=None):
    """The report must give this cause and match `says`. `rule` is one that needs a run."""

    def add(function):
        RUNS[function.__name__] = function, cause, says, rule
        return function

    return add


def mlp(inputs, outputs, width=16):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def adam(model, rate=1e-2):
    return torch.optim.Adam(model.parameters(), rate)


def sgd(model, rate, momentum=0.0):
    return torch.optim.SGD(model.parameters(), rate, momentum)


@run("divergence", "loss fell from .* no lower bound", "unbounded loss")
def autoencoder_rewarded_for_its_kl(mended=False):
    encoder, decoder = mlp(6, 4), mlp(2, 6)

    def loss(_):
        x = torch.randn(16, 6)
        mean, log_var = encoder(x).chunk(2, 1)
        code = mean + (log_var / 2).exp() * torch.randn_like(mean)
        kl = 0.5 * (mean**2 + log_var.exp() - 1 - log_var).sum(1).mean()
        return F.mse_loss(decoder(code), x) + (kl if mended else -kl)

    train_with(sgd(nn.ModuleList([encoder, decoder]), 0.05), loss, 80)


@run("divergence", "loss fell from .* no lower bound")
def entropy_target_out_of_reach(mended=False):
    log_alpha = nn.Parameter(torch.zeros(()))

    def loss(_):
        shortfall = 10 - torch.rand(8)
        return -((log_alpha.clamp(max=2) if mended else log_alpha).exp() * shortfall).mean()

    train_with(torch.optim.SGD([log_alpha], 0.15), loss, 30)


@run("divergence", "loss fell from .* no lower bound")
def critic_without_a_lipschitz_bound(mended=False):
    critic = mlp(4, 1)

    def loss(_):
        real, fake = critic(torch.randn(16, 4) + 2), critic(torch.randn(16, 4))
        return (fake.tanh() - real.tanh() if mended else fake - real).mean()

    train_with(sgd(critic, 0.2, 0.9), loss, 150)


@run("divergence", r"lower the learning rate of SGD from 3; try 0\.0")
def house_prices_at_a_high_rate(mended=False):
    model, x = mlp(5, 1), torch.randn(32, 5)
    optimizer = sgd(model, 0.03 if mended else 3.0)
    train_with(optimizer, lambda _: F.mse_loss(model(x), x.sum(1, keepdim=True)), 40)


@run("divergence", "jumped .* in step 12.* clip", "gradient spike")
def load_forecast_with_one_reading_in_watts(mended=False):
    model = mlp(4, 1)
    optimizer = sgd(model, 0.05)
    for step in range(40):
        x = torch.randn(16, 4)
        target = x.mean(1, keepdim=True) * (1e4 if step == 12 else 1)
        optimizer.zero_grad()
        F.mse_loss(model(x), target).backward()
        if mended:
            so.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@run("divergence", "grew from .* Bound .*log_scale", "unbounded parameter")
def kernel_width_that_only_grows(mended=False):
    model = nn.Linear(4, 1)
    model.log_scale = nn.Parameter(torch.tensor(1.0))

    def loss(_):
        width = (model.log_scale.clamp(max=4.6) if mended else model.log_scale).half().exp()
        x = torch.randn(16, 4)
        return model(x).square().mean() + (1e3 * torch.cdist(x, x) / width).mean()

    train_with(torch.optim.Rprop(model.parameters(), 0.01), loss, 60)


@run("divergence", "grows from step to step, and the optimizer doesn't", "growing input")
def reservoir_that_is_never_reset(mended=False):
    readout, state = nn.Linear(6, 1), torch.randn(8, 6)
    coupling = 1.8 * torch.linalg.qr(torch.randn(6, 6)).Q

    def loss(_):
        nonlocal state
        state = state @ coupling + torch.randn(8, 6)
        state = state.tanh() if mended else state
        return readout(state).square().mean()

    train_with(adam(readout, 1e-3), loss, 100)


@run("divergence", "wrong sign, or a target", "self-feeding loss")
def value_target_with_a_discount_above_one(mended=False):
    value, states = nn.Linear(3, 1), 1 + 0.1 * torch.randn(16, 3)

    def loss(_):
        target = 1 + (0.9 if mended else 1.9) * value(states.roll(1, 0)).detach()
        return F.mse_loss(value(states), target)

    train_with(sgd(value, 0.08), loss, 150)


@run("divergence", "passes through a loop .* smaller steps")
def heat_equation_with_too_long_a_time_step(mended=False):
    source, dt = nn.Parameter(torch.randn(16)), 0.2 if mended else 0.9

    def loss(_):
        heat = source
        for _ in range(60):
            heat = heat + dt * (heat.roll(1) - 2 * heat + heat.roll(-1))
        return heat.square().mean()

    train_with([source], loss, 2)


@run("divergence", "passes through a loop .* Bound what the loop's layers give")
def cellular_automaton_without_a_bound(mended=False):
    rule = nn.Conv1d(4, 4, 3, padding=1)
    nn.init.normal_(rule.weight, std=0.6)

    def loss(_):
        cells = torch.rand(2, 4, 8)
        for _ in range(70):
            cells = rule(cells).tanh() if mended else cells + rule(cells)
        return cells.square().mean()

    train_with(rule, loss, 2)


@run("divergence", "passes through a loop .* normalise its start")
def orthogonalisation_from_an_unscaled_start(mended=False):
    weight = nn.Parameter(torch.randn(6, 6))

    def loss(_):
        x = weight / weight.norm() if mended else weight
        for _ in range(8):
            x = 1.5 * x - 0.5 * x @ x.T @ x
        return x.trace()

    train_with([weight], loss, 2)


@run("divergence", "passes through a loop")
def compound_interest_in_percent(mended=False):
    model = mlp(3, 1)

    def loss(_):
        percent, wealth = 5 + model(torch.randn(8, 3)), torch.ones(8, 1)
        for _ in range(60):
            wealth = wealth * (1 + percent / 100 if mended else 1 + percent)
        return (wealth.log() - 3).square().mean()

    train_with(model, loss, 2)


class TrustRatio(torch.optim.Optimizer):
    def __init__(self, parameters, divide):
        super().__init__(parameters, {"lr": 0.01})
        self.divide = divide

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            ratio = (
                so.safe_div(p.norm(), p.grad.norm()) if self.divide else p.norm() / p.grad.norm()
            )
            p.sub_(0.01 * ratio * p.grad)


@run("update", r"safeops\.safe_(div|normalize)")
def trust_ratio_of_an_idle_expert(mended=False):
    experts = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])

    def loss(step):
        x, gate = torch.randn(8, 3), float(step < 3)
        return (experts[0](x) + gate * experts[1](x)).square().mean()

    train_with(TrustRatio(experts.parameters(), mended), loss)


class Accumulated(torch.optim.Optimizer):
    def __init__(self, parameters, divide):
        super().__init__(parameters, {"lr": 0.1})
        self.divide = divide

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            total = self.state[p].setdefault("total", torch.zeros_like(p)).addcmul_(p.grad, p.grad)
            if self.divide:
                p.sub_(0.1 * so.safe_div(p.grad, total.sqrt()))
            else:
                p.addcdiv_(p.grad, total.sqrt(), value=-0.1)


@run("update", "safe_div")
def adagrad_on_an_unseen_word(mended=False):
    words = nn.Embedding(50, 4)
    optimizer = Accumulated(words.parameters(), mended)
    train_with(optimizer, lambda _: words(torch.randint(50, (8,))).square().mean())


@run("edge", r"safeops\.safe_sqrt\(variance\)")
def texture_of_a_flat_patch(mended=False):
    patches = nn.Parameter(torch.cat([torch.ones(1, 9), torch.randn(5, 9)]))

    def loss(_):
        variance = (patches - patches.mean(1, keepdim=True)).square().mean(1)
        contrast = so.safe_sqrt(variance) if mended else variance.sqrt_()
        return (contrast - 0.5).square().mean()

    train_with([patches], loss)


@run("edge", r"safeops\.safe_pow\(degree, -0\.5\)")
def citation_graph_with_a_lone_paper(mended=False):
    model, links = mlp(4, 3), torch.ones(6, 6).triu(1)
    links[0] = 0

    def loss(_):
        degree = (adjacency := links + links.T).sum(1)
        scale = so.safe_pow(degree, -0.5) if mended else degree.pow_(-0.5)
        mixed = (scale[:, None] * adjacency * scale) @ torch.randn(6, 4)
        return F.cross_entropy(model(mixed), torch.randint(3, (6,)))

    train_with(model, loss)


@run("edge", "mask the missing data before this line: with valid = rainfall != 0")
def rain_gauges_that_write_0(mended=False):
    model = mlp(3, 1)

    def loss(_):
        weather = torch.randn(32, 3)
        rainfall = weather[:, :1].exp() * (torch.rand(32, 1) > 0.2)
        valid = rainfall != 0 if mended else None
        target = torch.where(valid, rainfall, 1).log() if mended else rainfall.log()
        return so.masked_mean((model(weather) - target).square(), valid)

    train_with(model, loss)


@run("data", "the mask comes too late")
def lab_results_masked_after_the_loss(mended=False):
    model = mlp(4, 2)

    def loss(_):
        results = torch.randn(16, 2).masked_fill(torch.rand(16, 2) < 0.1, math.nan)
        measured = ~results.isnan()
        errors = model(torch.randn(16, 4)) - (results.nan_to_num() if mended else results)
        return errors.square()[measured].mean()

    train_with(model, loss)


@run("precision", r"safeops\.safe_logcumsumexp|logsumexp")
def survival_risk_sets(mended=False):
    model = nn.Linear(3, 1)

    def loss(_):
        risk = model(torch.randn(32, 3) * 150).squeeze(1)
        at_risk = so.safe_logcumsumexp(risk, 0) if mended else risk.exp().cumsum(0).log()
        return (at_risk - risk).mean()

    train_with(adam(model), loss)


@run("edge", r"safeops\.(safe_acos|angle_between)")
def gaze_error_of_a_perfect_guess(mended=False):
    offset = nn.Parameter(torch.zeros(3))

    def loss(_):
        gaze = F.normalize(torch.randn(16, 3))
        cosine = (F.normalize(gaze + offset) * gaze).sum(1)
        return (so.safe_acos(cosine) if mended else cosine.acos()).mean()

    train_with([offset], loss)


@run("domain", "further up.* softplus|further up.*functional.softplus")
def spike_counts_from_an_unbounded_rate(mended=False):
    model = mlp(3, 1)

    def loss(_):
        rate, counts = model(3 * torch.randn(32, 3)), torch.poisson(torch.ones(32, 1))
        rate = F.softplus(rate) if mended else rate
        return (rate - counts * rate.log()).mean()

    train_with(model, loss)
