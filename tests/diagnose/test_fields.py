"""The steps from other fields get the right line, cause and advice."""

import pytest

import safeops as so

from . import field_steps
from .support import marked_line, report_text

NO_FINITE_RESULT, FURTHER_UP = "no finite result is right", "the bug lies further up"

# The cause, some words of the advice, and whether `verify` bears that out.
EXPECTED = {
    "cox_partial_likelihood": ("precision", "torch.logcumsumexp", True),
    "weibull_at_time_zero": ("edge", "valid = times != 0", None),
    "lennard_jones_self_distance": ("edge", "safeops.safe_div", True),
    "straight_bond_angle": ("edge", "safeops.angle_between", True),
    "hodgkin_huxley_rate": ("edge", "safeops.exprel(-0.1 * shifted)", True),
    "annuity_at_zero_interest": ("edge", "series, which starts with 10,", None),
    "sharpe_ratio_of_cash": ("edge", NO_FINITE_RESULT, None),
    "heston_variance_goes_negative": ("domain", FURTHER_UP, None),
    "haversine_of_one_place": ("edge", "safeops.safe_sqrt", True),
    "vegetation_index_of_no_data": ("edge", "valid = infrared + red != 0", None),
    "log_rainfall_with_a_placeholder": ("domain", "valid = rain != -9999", None),
    "sinkhorn_with_a_small_epsilon": (
        "precision",
        "safeops.safe_softmax(-cost / 0.01, dim=1)",
        True,
    ),
    "hidden_markov_forward": ("precision", "add logarithms", None),
    "poisson_with_a_rectified_rate": ("domain", "softplus", None),
    "binomial_coefficient_from_factorials": ("precision", "log space", True),
    "tobit_in_the_tail": ("precision", "safeops.stable_log_ndtr((value - loc) / scale)", None),
    "poincare_distance_to_itself": ("edge", "safeops.safe_acosh", True),
    "isolated_node": ("edge", "safeops.safe_pow", True),
    "gamma_correction_of_black": ("edge", "safeops.safe_pow", True),
    "peak_signal_to_noise_of_a_perfect_image": ("edge", NO_FINITE_RESULT, False),
    "variance_of_timestamps": ("precision", "safeops.safe_std", True),
    "pairwise_ranking_in_half_precision": ("precision", "safeops.stable_logsigmoid", True),
    "kalman_covariance_with_a_sign_error": ("domain", FURTHER_UP, None),
    "beta_likelihood_of_a_full_share": ("edge", "torch.clamp", None),
    "particle_weights_vanish": ("precision", "keep the logarithm", None),
    "invariant_mass_of_a_photon": ("edge", "safeops.safe_sqrt", True),
    "planck_spectrum_in_the_wien_tail": (
        "precision",
        "torch.expm1(-(frequency / temperature))",
        True,
    ),
    "mutual_information_with_an_empty_cell": ("edge", "safeops.safe_xlogy", True),
    "batch_of_one_with_no_epsilon": ("edge", "eps=", None),
}
LABELS = {True: "fix (tried, and it holds)", False: "no fix held", None: "fix (not "}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_step(name):
    step, (cause, words, verified) = getattr(field_steps, name), EXPECTED[name]
    text = report_text(lambda: so.explain(step))
    assert "at {}:{}".format(*marked_line(step)) in text
    assert f"cause: {cause};" in text
    assert words in text.partition("fix (not tried):")[2]
    assert LABELS[verified] in report_text(lambda: so.explain(step, verify=True))
