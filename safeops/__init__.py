"""Numerically safe PyTorch operators: exact inside the domain, finite at its edges."""

import sys as _sys
import typing as _typing

from . import _names

# `python -m safeops` imports this first, and must leave it to the program to import torch, which
# reads the environment. While Python looks for the module of `-m`, that is the first argument.
if _sys.argv[:1] != ["-m"] or _sys.orig_argv[-len(_sys.argv)] not in ("safeops", "-msafeops"):
    from . import _accelerator, _cpu, nn  # noqa: F401
    from ._engine.fusion import set_fusion
    from ._losses.bernoulli import binary_cross_entropy
    from ._losses.binary import binary_cross_entropy_with_logits, sigmoid_focal_loss
    from ._losses.boxes import box_iou_loss
    from ._losses.counts import negative_binomial_nll_loss, poisson_nll_loss
    from ._losses.cross_entropy import cross_entropy, softmax_focal_loss
    from ._losses.dice import dice_loss
    from ._losses.gaussian import gaussian_nll_loss
    from ._losses.kl_div import kl_div
    from ._losses.regression import huber_loss, l1_loss, logcosh_loss, mse_loss
    from ._losses.rmse import rmse_loss
    from ._losses.softmax_entropy import softmax_entropy, softmax_kl
    from ._losses.sqrt_diff import sqrt_diff_loss
    from ._losses.tokens import token_log_probs
    from ._ops.angles import angle_between, safe_cosine_similarity
    from ._ops.cdist import safe_cdist
    from ._ops.cholesky import psd_logdet, safe_cholesky
    from ._ops.clipping import clip_grad_norm_
    from ._ops.decompositions import safe_eigh, safe_svd
    from ._ops.exponentials import exprel, safe_exp, safe_expm1
    from ._ops.extremes import masked_amax, masked_amin
    from ._ops.hyperbolic import logcosh, safe_acosh, safe_atanh, stable_tanh, tanh_log_det
    from ._ops.log_arithmetic import log1mexp, logdiffexp, safe_logaddexp
    from ._ops.log_beta import log_beta
    from ._ops.log_ratio import log_ratio
    from ._ops.logarithms import (
        safe_log,
        safe_log1p,
        safe_log2,
        safe_log10,
        safe_xlog1py,
        safe_xlogy,
    )
    from ._ops.logcumsumexp import safe_logcumsumexp
    from ._ops.matrix_function import matrix_function
    from ._ops.nearest_rotation import nearest_rotation
    from ._ops.normal import log_ndtr_diff, normal_kl
    from ._ops.norms import safe_norm, safe_normalize, safe_pairwise_distance, safe_rms
    from ._ops.piecewise import piecewise
    from ._ops.polar import safe_abs, safe_angle, safe_atan2, safe_hypot
    from ._ops.powers import safe_pow, signed_pow
    from ._ops.products import safe_mul
    from ._ops.quotients import safe_div, safe_reciprocal
    from ._ops.roots import safe_rsqrt, safe_sqrt, sqrt1pm1
    from ._ops.rotation_angle import rotation_angle
    from ._ops.rotation_frames import rotation_from_vectors
    from ._ops.rotation_vectors import matrix_to_rotvec, rotvec_to_matrix
    from ._ops.segments import (
        segment_amax,
        segment_logsumexp,
        segment_mean,
        segment_softmax,
        segment_std,
    )
    from ._ops.sigmoids import safe_logit, stable_logsigmoid, stable_sigmoid
    from ._ops.softmax import (
        masked_log_softmax,
        masked_logsumexp,
        masked_softmax,
        safe_log_softmax,
        safe_logsumexp,
        safe_softmax,
    )
    from ._ops.softplus import inverse_softplus, log_softplus, stable_softplus
    from ._ops.special import log_i0, stable_log_ndtr
    from ._ops.spectral import clamp_eigenvalues, safe_logm, safe_powm, safe_sqrtm
    from ._ops.sums import masked_mean, masked_sum, safe_mean
    from ._ops.trigonometric import safe_acos, safe_asin, stable_sinc
    from ._ops.variances import masked_standardize, masked_std, masked_var, safe_std, safe_var

__version__ = "0.3.0"

__all__ = [
    "DomainError",
    "NonFiniteError",
    "angle_between",
    "audit",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "box_iou_loss",
    "clamp_eigenvalues",
    "clip_grad_norm_",
    "cross_entropy",
    "detect",
    "dice_loss",
    "explain",
    "exprel",
    "gaussian_nll_loss",
    "guard",
    "huber_loss",
    "inverse_softplus",
    "kl_div",
    "l1_loss",
    "log1mexp",
    "log_beta",
    "log_i0",
    "log_ndtr_diff",
    "log_ratio",
    "log_softplus",
    "logcosh",
    "logcosh_loss",
    "logdiffexp",
    "masked_amax",
    "masked_amin",
    "masked_log_softmax",
    "masked_logsumexp",
    "masked_mean",
    "masked_softmax",
    "masked_standardize",
    "masked_std",
    "masked_sum",
    "masked_var",
    "matrix_function",
    "matrix_to_rotvec",
    "mse_loss",
    "nearest_rotation",
    "negative_binomial_nll_loss",
    "nn",
    "normal_kl",
    "piecewise",
    "poisson_nll_loss",
    "psd_logdet",
    "rmse_loss",
    "rotation_angle",
    "rotation_from_vectors",
    "rotvec_to_matrix",
    "safe_abs",
    "safe_acos",
    "safe_acosh",
    "safe_angle",
    "safe_asin",
    "safe_atan2",
    "safe_atanh",
    "safe_cdist",
    "safe_cholesky",
    "safe_cosine_similarity",
    "safe_div",
    "safe_eigh",
    "safe_exp",
    "safe_expm1",
    "safe_hypot",
    "safe_log",
    "safe_log1p",
    "safe_log2",
    "safe_log10",
    "safe_log_softmax",
    "safe_logaddexp",
    "safe_logcumsumexp",
    "safe_logit",
    "safe_logm",
    "safe_logsumexp",
    "safe_mean",
    "safe_mul",
    "safe_norm",
    "safe_normalize",
    "safe_pairwise_distance",
    "safe_pow",
    "safe_powm",
    "safe_reciprocal",
    "safe_rms",
    "safe_rsqrt",
    "safe_softmax",
    "safe_sqrt",
    "safe_sqrtm",
    "safe_std",
    "safe_svd",
    "safe_var",
    "safe_xlog1py",
    "safe_xlogy",
    "segment_amax",
    "segment_logsumexp",
    "segment_mean",
    "segment_softmax",
    "segment_std",
    "set_fusion",
    "sigmoid_focal_loss",
    "signed_pow",
    "softmax_entropy",
    "softmax_focal_loss",
    "softmax_kl",
    "sqrt1pm1",
    "sqrt_diff_loss",
    "stable_log_ndtr",
    "stable_logsigmoid",
    "stable_sigmoid",
    "stable_sinc",
    "stable_softplus",
    "stable_tanh",
    "tanh_log_det",
    "token_log_probs",
    "watch",
]

if _typing.TYPE_CHECKING:
    from ._diagnose.audit import audit
    from ._diagnose.detect import detect
    from ._diagnose.explain import explain
    from ._diagnose.guard import guard
    from ._diagnose.report import NonFiniteError
    from ._diagnose.watch import DomainError, watch
else:  # type checkers would take any name for valid if they saw this

    def __getattr__(name: str) -> _typing.Any:
        """Diagnosis is imported when it is first used."""
        if name not in _names.DIAGNOSIS:
            raise _names.missing_attribute(name, __all__)
        from ._diagnose import load

        return globals().setdefault(name, load(_names.DIAGNOSIS[name], name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
