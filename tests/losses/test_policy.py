"""For policy optimisation: token log-probabilities, capped slopes and a floored deviation."""

import math
from functools import partial

import pytest
import torch

import safeops as so
from safeops._engine.backends import shortcuts

from ..floats import assert_identical, largest
from ..gpu.test_formulas import narrow  # noqa: F401
from ..specs.tokens import gathered_log_softmax
from ..vectors.allocations import allocated
from ..vectors.support import assert_agree, assert_relative, evaluate, rand, randn
from .support import both_paths

T = torch.tensor


@pytest.fixture(params=["shortcut", "definition"])
def method(request, monkeypatch):
    if request.param == "definition":
        monkeypatch.setattr(shortcuts, "accepts", lambda *_: False)


@pytest.mark.parametrize("shape", [(7,), (3, 7), (2, 3, 7), (2, 1, 3, 7)], ids=str)
def test_token_log_probs_are_torchs(shape, method, device):
    x, tokens = randn(*shape, device=device), torch.randint(7, shape[:-1], device=device)
    theirs = partial(gathered_log_softmax, tokens=tokens)
    assert_agree(partial(so.token_log_probs, target=tokens), theirs, x)
    weights = rand(*shape[:-1], device=device)
    weighted = partial(so.token_log_probs, target=tokens, mask=weights, ignore_index=2)
    assert_agree(weighted, lambda x: theirs(x) * weights * (tokens != 2), x)


@both_paths
def test_a_sure_token(method, path, device):
    ours = partial(so.token_log_probs, target=T([[0]], device=device))
    value, gradient = evaluate(ours, T([[[20.0, 0]]], device=device))
    assert_relative(value, -math.log1p(math.exp(-20)))
    assert_relative(gradient, [1 / (1 + math.exp(20)), -1 / (1 + math.exp(20))])


def test_a_masked_out_token_may_be_anything(method, device):
    x, tokens = randn(2, 3, 7, device=device), torch.randint(7, (2, 3), device=device)
    keep = T([[True, True, False], [True, False, False]], device=device)
    clean = evaluate(partial(so.token_log_probs, target=tokens, mask=keep), x)
    spoiled = partial(so.token_log_probs, target=tokens.where(keep, 99), mask=keep)
    assert_identical(evaluate(spoiled, x.where(keep[..., None], torch.nan)), clean)


def test_sliced_logits_are_neither_copied_nor_kept():
    logits = torch.randn(2, 193, 32000, dtype=torch.bfloat16, requires_grad=True)
    tokens = torch.randint(32000, (2, 193))
    value, peak, held = allocated(lambda: so.token_log_probs(logits[:, :-1], tokens[:, 1:]))
    assert value.dtype == torch.float32
    assert peak < logits.nbytes / 2
    assert held < logits.nbytes / 100


def test_tokens_that_do_not_fit():
    x, tokens = torch.randn(2, 3, 7), torch.ones(2, 3, dtype=torch.long)
    with pytest.raises(ValueError, match=r"^token_log_probs: target must .*logits\[:, :-1\]"):
        so.token_log_probs(x, tokens[:, 1:])
    with pytest.raises(ValueError, match=r"^token_log_probs: target must be a class from 0 to 6"):
        so.token_log_probs(x, 7 * tokens)
    with pytest.raises(TypeError, match=r"^token_log_probs: target must hold class indices"):
        so.token_log_probs(x, tokens.float())


@pytest.mark.parametrize("function", [so.safe_exp, so.safe_expm1])
@both_paths
def test_a_capped_slope_leaves_the_value_alone(function, dtype, method, path, device):
    x = T([-math.inf, -8, 0, 2, 5, 2e4, math.inf], dtype=dtype, device=device)
    capped = partial(function, max_slope=10)
    value, gradient = evaluate(capped, x)
    assert_identical(value, function(x))
    assert_relative(gradient, x.double().exp().clamp_max(10))
    assert_relative(torch.func.jacfwd(torch.func.jacrev(capped))(x[3]), math.exp(2))
    assert torch.func.hessian(capped)(x[5]) == 0
    assert evaluate(capped, x.new_tensor([math.nan]))[1].isnan()
    with pytest.raises(ValueError, match="max_slope must be above 0"):
        function(x, max_slope=0)


def _floored(x, mask, floor):
    count = mask.sum(-1, keepdim=True)
    centred = (x - (x * mask).sum(-1, keepdim=True) / count) * mask
    return centred / (centred.square().sum(-1, keepdim=True) / count).clamp_min(floor**2).sqrt()


@pytest.mark.parametrize("weighted", [False, True])
@both_paths
def test_a_floor_on_the_deviation(weighted, path, device):
    x = randn(5, 6, device=device) * T([0, 1e-9, 0.1, 2, 1e9], device=device)[:, None]
    mask = (torch.arange(6, device=device) < 5)[None].to(x.dtype if weighted else torch.bool)
    ours = partial(so.masked_standardize, mask=mask, dim=-1, min_std=0.25)
    assert_agree(ours, partial(_floored, mask=mask, floor=0.25), x)
    assert torch.autograd.gradgradcheck(ours, x[:4].clone().requires_grad_())


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_rewards_one_ulp_apart(as_on_a_gpu, request):
    if as_on_a_gpu:
        request.getfixturevalue("narrow")
    top = largest(torch.float32)
    rewards = T([[1, 1 + 2**-23], [top, top], [0, 2**-140], [-top, top]])
    ours = partial(so.masked_standardize, mask=None, dim=1, min_std=0.25)
    value, gradient = evaluate(lambda x: ours(x)[:, 0], rewards)
    assert_relative(value, [-(2**-22), 0, -(2**-139), -1])
    assert_relative(gradient, [[2, -2]] * 3 + [[0, 0]])
    with pytest.raises(ValueError, match="min_std must be above 0"):
        ours(rewards, min_std=0)
