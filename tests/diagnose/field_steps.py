"""Steps that fail in plain torch, from many fields. `# cause` marks the line to name."""

import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn, tensor

from .support import leaf


def cox_partial_likelihood():
    """Survival analysis: risk scores overflow before their cumulative sum."""
    risk = leaf(95.0, 2.0, -1.0)
    at_risk = risk.exp().cumsum(0)  # cause
    return -(risk - at_risk.log()).mean()


def weibull_at_time_zero():
    """Survival analysis: an event at time 0."""
    shape, times = leaf(0.8), tensor([0.0, 1.0, 2.5])
    return -((shape - 1) * times.log() - times**shape).sum()  # cause


def lennard_jones_self_distance():
    """Molecular dynamics: the diagonal of the distance matrix is masked too late."""
    x = leaf([0.0, 0.0], [1.2, 0.0], [0.0, 1.1])
    inverse = 1 / (x[:, None] - x).square().sum(-1)  # cause
    return torch.where(torch.eye(3, dtype=torch.bool), 0, inverse**6 - inverse**3).sum()


def straight_bond_angle():
    """Molecular dynamics: three atoms in a line."""
    a, b = leaf([1.0, 0.0, 0.0]), leaf([-2.0, 0.0, 0.0])
    angle = F.cosine_similarity(a, b, dim=-1).acos()  # cause
    return (angle - 1.9).square().sum()


def hodgkin_huxley_rate():
    """Neuroscience: a gate's rate at exactly -40 mV."""
    shifted = leaf(-40.0, -65.0) + 40
    return (0.1 * shifted / (1 - torch.exp(-shifted / 10))).sum()  # cause


def annuity_at_zero_interest():
    """Finance: the annuity factor at a rate of 0."""
    rate = leaf(0.0, 0.05)
    return ((1 - (1 + rate) ** -10) / rate).sum()  # cause


def sharpe_ratio_of_cash():
    """Finance: a portfolio whose returns are constant."""
    returns = leaf(1.0) * torch.full((8,), 0.25)
    return -returns.mean() / returns.std()  # cause


def heston_variance_goes_negative():
    """Finance: an Euler step takes the variance far below 0."""
    variance = leaf(0.04, 0.04)
    for shock in tensor([[-3.0, 0.1], [0.2, 0.1]]):
        variance = variance + 0.5 * variance.sqrt() * shock  # cause
    return variance.sum()


def haversine_of_one_place():
    """Geodesy: the prediction is exactly right."""
    latitude, target = leaf(0.8, 0.3), tensor([0.8, 0.1])
    chord = torch.sin((latitude - target) / 2) ** 2
    return (2 * torch.asin(chord.sqrt())).mean()  # cause


def vegetation_index_of_no_data():
    """Remote sensing: both bands are 0 outside the swath."""
    infrared, red = tensor([0.6, 0.0]), tensor([0.2, 0.0])
    index = (infrared - red) / (infrared + red)  # cause
    return (leaf(0.5) * index - 0.3).square().mean()


def log_rainfall_with_a_placeholder():
    """Climate: -9999 stands for a missing reading."""
    rain = tensor([0.0, 3.0, -9999.0])
    return F.mse_loss(leaf(0.1, 0.1, 0.1), rain.log1p())  # cause


def sinkhorn_with_a_small_epsilon():
    """Optimal transport: the Gibbs kernel underflows."""
    cost = leaf([2.0, 3.0], [0.0, 0.1])
    kernel = (-cost / 0.01).exp()
    u = 0.5 / kernel.sum(1)  # cause
    return (u[:, None] * kernel * cost).sum()


def hidden_markov_forward():
    """Genomics: the forward algorithm on a long sequence, without scaling."""
    transition, alpha = leaf([0.9, 0.1], [0.2, 0.8]), tensor([0.5, 0.5])
    for _ in range(12):
        alpha = (alpha @ transition) * tensor([1e-5, 2e-5])
    return -alpha.sum().log()  # cause


def poisson_with_a_rectified_rate():
    """Ecology: a rate of 0 from relu meets a count of 2."""
    rate, counts = leaf(-0.5, 1.5).relu(), tensor([2.0, 1.0])
    return (rate - counts * rate.log()).mean()  # cause


def binomial_coefficient_from_factorials():
    """Statistics: factorials overflow before they cancel."""
    n, k = leaf(60.0), tensor(20.0)
    ways = (n + 1).lgamma().exp() / ((k + 1).lgamma().exp() * (n - k + 1).lgamma().exp())  # cause
    return ways.log().sum()


def tobit_in_the_tail():
    """Econometrics: a censored observation far from the mean."""
    censored = D.Normal(leaf(8.0), 1.0).cdf(tensor(0.0))
    return -censored.log().sum()  # cause


def poincare_distance_to_itself():
    """Hyperbolic embeddings: a pair of equal points."""
    u, v = leaf([0.1, 0.2]), tensor([[0.1, 0.2]])
    gap = (u - v).square().sum(-1) / ((1 - u.square().sum(-1)) * (1 - v.square().sum(-1)))
    return torch.acosh(1 + 2 * gap).sum()  # cause


def isolated_node():
    """Graphs: a node with no edge has degree 0."""
    adjacency = tensor([[0.0, 1, 0], [1, 0, 0], [0, 0, 0]])
    scale = adjacency.sum(1).pow(-0.5)  # cause
    return (scale[:, None] * adjacency * scale @ leaf(1.0, 2.0, 3.0)).square().sum()


def gamma_correction_of_black():
    """Imaging: a black pixel."""
    return (leaf(0.0, 0.5) ** (1 / 2.2) - 0.4).abs().mean()  # cause


def peak_signal_to_noise_of_a_perfect_image():
    """Imaging: no error at all."""
    error = F.mse_loss(leaf(0.2, 0.7), tensor([0.2, 0.7]))
    return 10 * error.log10()  # cause


def variance_of_timestamps():
    """Time series: the mean of squares less the squared mean, far from the origin."""
    x = leaf(10000.1, 10000.2, 10000.4)
    return (x.square().mean() - x.mean().square()).sqrt()  # cause


def pairwise_ranking_in_half_precision():
    """Recommendation: a badly ranked pair."""
    margin = leaf(-20.0, 1.0, dtype=torch.float16)
    return -margin.sigmoid().log().mean()  # cause


def kalman_covariance_with_a_sign_error():
    """Control: the noise is subtracted."""
    covariance = leaf([0.5, 0.0], [0.0, 0.1]) - 0.3 * torch.eye(2)
    return -D.MultivariateNormal(torch.zeros(2), covariance).log_prob(torch.ones(2))  # cause


def beta_likelihood_of_a_full_share():
    """Social science: a proportion of exactly 1."""
    return -D.Beta(leaf(2.0), leaf(3.0)).log_prob(tensor([0.4, 1.0])).sum()  # cause


def particle_weights_vanish():
    """Robotics: no particle is near the observation."""
    particles = leaf(0.0, 1.0, 2.0)
    weights = (-0.5 * (particles - 30) ** 2).exp()
    return particles[torch.multinomial(weights, 3, replacement=True)].mean()  # cause


def invariant_mass_of_a_photon():
    """Particle physics: E² - p² is 0, up to rounding."""
    momentum = leaf([30.1, 40.3, 12.7], [3.3, 1.9, 7.7], [51.3, 0.7, 9.1])
    energy = momentum.norm(dim=1)
    return (energy**2 - momentum.square().sum(1)).sqrt().sum()  # cause


def planck_spectrum_in_the_wien_tail():
    """Astronomy: exp overflows in a denominator."""
    frequency, temperature = tensor([1.0, 300.0]), leaf(2.7)
    return (frequency**3 / ((frequency / temperature).exp() - 1)).sum()  # cause


def mutual_information_with_an_empty_cell():
    """Information theory: 0 log 0."""
    joint = leaf([0.5, 0.0], [0.25, 0.25])
    product = joint.sum(0, keepdim=True) * joint.sum(1, keepdim=True)
    return (joint * (joint / product).log()).sum()  # cause


def batch_of_one_with_no_epsilon():
    """Chemometrics: a constant spectrum is normalised with eps=0."""
    return nn.LayerNorm(3, eps=0.0)(leaf([2.0, 2.0, 2.0])).square().sum()  # cause
