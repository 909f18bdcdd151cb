"""What each rank checks: `python -m tests.distributed.ranks RANK SIZE STORE`.

The reference is always plain torch in one process on the whole batch.
"""

import contextlib
import copy
import datetime
import inspect
import sys
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import safeops as so
from safeops._engine.backends import blocks
from safeops._engine.compat import CAN_FUSE

from ..gpu.disguise import as_gpu, uncompiled
from ..paths import is_fused
from ..specs import SPECS
from ..specs.boxes import textbook_giou

ROWS, CLASSES = 9, 4
WEIGHT = torch.tensor([1.0, 2.0, 0.5, 3.0], dtype=torch.float64)


def _softmax_focal(out, y, keep):
    log_p = -F.cross_entropy(out, y.argmax(1), reduction="none")
    return (-((1 - log_p.exp()) ** 2) * log_p)[keep].mean()


def _sigmoid_focal(out, y, keep):
    wrong = out.sigmoid() * (1 - y) + (1 - out.sigmoid()) * y
    return (wrong**2 * F.binary_cross_entropy_with_logits(out, y, reduction="none"))[keep].mean()


def _dice(out, y, keep):
    p, y = out.sigmoid()[keep], y[keep]
    return 1 - (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)


def _box(x):
    return torch.cat([x[:, :2], x[:, :2] + x[:, 2:].exp()], 1)


def _standardized(out, y, keep, group):
    """A loss of each rank's own elements, whose mean over the ranks is the reference."""
    return (so.masked_standardize(out, keep[:, None], 0, group=group) * y).sum() * group.size()


def _statistic(function):
    return lambda out, y, keep, group: function(out, keep[:, None], 0, group=group).square().sum()


def _loss(function, squash=lambda out: out, **options):
    return lambda out, y, keep, group: function(
        squash(out), y, mask=keep[:, None], group=group, **options
    )


def _class_loss(function, **options):
    return lambda out, y, keep, group: function(out, y.argmax(1), mask=keep, group=group, **options)


def _on_kept(function):
    return lambda out, y, keep: function(out[keep], y[keep])


def objectives():
    """name: (on a rank's share with safeops, on the whole batch with torch)."""
    return {
        "masked_mean": (_statistic(so.masked_mean), _on_kept(lambda x, y: (x.mean(0) ** 2).sum())),
        "masked_var": (_statistic(so.masked_var), _on_kept(lambda x, y: (x.var(0) ** 2).sum())),
        "masked_std": (_statistic(so.masked_std), _on_kept(lambda x, y: x.var(0).sum())),
        "masked_standardize": (
            _standardized,
            _on_kept(lambda x, y: ((x - x.mean(0)) / x.std(0, correction=0) * y).sum()),
        ),
        "sqrt_diff_loss": (
            _loss(so.sqrt_diff_loss, torch.exp),
            _on_kept(lambda x, y: F.mse_loss(x.exp().sqrt(), y.sqrt())),
        ),
        "mse_loss": (_loss(so.mse_loss), _on_kept(F.mse_loss)),
        "l1_loss": (_loss(so.l1_loss), _on_kept(F.l1_loss)),
        "huber_loss": (_loss(so.huber_loss), _on_kept(F.huber_loss)),
        "logcosh_loss": (
            _loss(so.logcosh_loss),
            _on_kept(lambda x, y: (x - y).cosh().log().mean()),
        ),
        "rmse_loss": (_loss(so.rmse_loss), _on_kept(lambda x, y: F.mse_loss(x, y).sqrt())),
        "binary_cross_entropy_with_logits": (
            _loss(so.binary_cross_entropy_with_logits),
            _on_kept(F.binary_cross_entropy_with_logits),
        ),
        "kl_div": (
            _loss(so.kl_div, reduction="batchmean"),
            _on_kept(lambda x, y: F.kl_div(x, y, reduction="batchmean")),
        ),
        "sigmoid_focal_loss": (_loss(so.sigmoid_focal_loss), _sigmoid_focal),
        "dice_loss": (_loss(so.dice_loss, torch.sigmoid), _dice),
        "cross_entropy": (
            _class_loss(so.cross_entropy, weight=WEIGHT),
            _on_kept(lambda x, y: F.cross_entropy(x, y.argmax(1), WEIGHT)),
        ),
        "binary_cross_entropy": (
            _loss(so.binary_cross_entropy, torch.sigmoid),
            _on_kept(F.binary_cross_entropy_with_logits),
        ),
        "gaussian_nll_loss": (
            _loss(so.gaussian_nll_loss, log_var=0.0),
            _on_kept(lambda x, y: F.mse_loss(x, y) / 2),
        ),
        "poisson_nll_loss": (_loss(so.poisson_nll_loss), _on_kept(F.poisson_nll_loss)),
        "negative_binomial_nll_loss": (
            _loss(so.negative_binomial_nll_loss, log_shape=0.0),
            _on_kept(lambda x, y: (y * F.softplus(-x) + F.softplus(x)).mean()),
        ),
        "box_iou_loss": (
            lambda out, y, keep, group: so.box_iou_loss(_box(out), _box(y), mask=keep, group=group),
            _on_kept(lambda x, y: textbook_giou(_box(x), _box(y), torch).mean()),
        ),
        "softmax_focal_loss": (_class_loss(so.softmax_focal_loss), _softmax_focal),
    }


def batches():
    """The whole batch and this rank's rows: uneven, then with nothing kept, then with no rows."""
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    x, y = torch.randn(ROWS, 3), torch.rand(ROWS, CLASSES)
    for sizes, dropped in (([2, 3, 4], [3]), ([2, 3, 4], [0, 1, 5]), ([0, 4, 5], [6])):
        keep = torch.ones(ROWS, dtype=torch.bool).index_fill(0, torch.tensor(dropped), False)
        sizes = [*sizes[: size - 1], sum(sizes[size - 1 :])]
        yield (x, y, keep), [t.split(sizes)[rank] for t in (x, y, keep)]


def check_every_function_with_a_group_is_listed():
    functions = {name: f for name in so.__all__ if inspect.isfunction(f := getattr(so, name))}
    assert {n for n, f in functions.items() if "group" in inspect.signature(f).parameters} == set(
        objectives()
    )


def _check_gradients(wrap):
    for name, (shared, reference) in objectives().items():
        for (x, y, keep), (own_x, own_y, own_keep) in batches():
            model = nn.Linear(3, CLASSES)
            wrapped = wrap(copy.deepcopy(model))
            expected = reference(model(x), y, keep)
            expected.backward()
            got = shared(wrapped(own_x), own_y, own_keep, dist.group.WORLD)
            got.backward()
            if name != "masked_standardize":
                assert_close(got, expected, msg=lambda text, name=name: f"{name}: {text}")
            for ours, theirs in zip(wrapped.parameters(), model.parameters(), strict=True):
                gradient = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
                assert_close(gradient, theirs.grad, msg=lambda text, name=name: f"{name}: {text}")


def check_ddp():
    _check_gradients(nn.parallel.DistributedDataParallel)


def check_fsdp2():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    _check_gradients(lambda model: fully_shard(model, mesh=mesh))


def check_fusion_compile_and_no_rank_keeping_anything():
    (x, _, keep), (own, _, own_keep) = next(batches())

    def mean(x, keep):
        return so.masked_mean(x, keep[:, None], fill=7, group=dist.group.WORLD)

    for function in (mean, torch.compile(mean, fullgraph=True, backend="aot_eager")):
        with so.set_fusion("on" if CAN_FUSE else "off"):
            value = function(own.requires_grad_(), own_keep)
            assert function(own, torch.zeros_like(own_keep)) == 7
        assert_close(value, x[keep].mean())
        assert function is not mean or is_fused(value) == CAN_FUSE
        slope = own_keep[:, None].expand_as(own) * dist.get_world_size() / x[keep].numel()
        assert_close(torch.autograd.grad(value, own)[0], slope)


@contextlib.contextmanager
def _in_blocks():
    with mock.patch.multiple(blocks, MAX_UNSPLIT_ON_CPU=0, _CPU_BLOCK=4):
        yield


@contextlib.contextmanager
def _with_gpu_kernels():
    with as_gpu(), uncompiled(), so.set_fusion("on"):
        yield


def check_ranks_may_take_different_paths():
    """As when a kernel fails on one rank, or only one has a large batch or is being profiled."""
    ways = [_with_gpu_kernels if CAN_FUSE else contextlib.nullcontext, _in_blocks]
    ways += [lambda: FlopCounterMode(display=False)]
    (x, y, keep), (own, own_y, own_keep) = next(batches())
    first = (0, 2, 5)[dist.get_rank()]
    for name in ("masked_mean", "masked_standardize", "mse_loss", "kl_div", "cross_entropy"):
        shared, reference = objectives()[name]
        whole = x[:, [0, 1, 2, 0]].requires_grad_()
        (slopes,) = torch.autograd.grad(reference(whole, y, keep), whole)
        # Transposed, so that a kernel's axes are in another order than the call's.
        out = own[:, [0, 1, 2, 0]].float().T.contiguous().T.requires_grad_()
        with ways[dist.get_rank()]():
            shared(out, own_y.float(), own_keep, dist.group.WORLD).backward()
        expected = slopes[first : first + len(own)].float() * dist.get_world_size()
        assert_close(out.grad, expected, msg=lambda text, name=name: f"{name}: {text}")


def check_one_rank_may_watch():
    keep = torch.full((2,), dist.get_rank() > 0)
    with so.watch(strict=True) if dist.get_rank() == 0 else contextlib.nullcontext():
        assert so.masked_mean(torch.ones(2), keep, group=dist.group.WORLD) == 1


def check_clipping_sharded_gradients():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for scale, p in [(1, 2), (1e200, 2), (1e200, torch.inf), (torch.nan, torch.inf)]:
        torch.manual_seed(0)
        whole = [torch.randn(shape) for shape in [(5, 3), (1, 2), (4,), (2,)]]
        norm = torch.linalg.vector_norm(torch.cat([x.flatten() for x in whole]), p)
        given = [x * scale if scale == scale or x is whole[1] else x for x in whole]
        grads = [distribute_tensor(x, mesh, [Shard(0)]) for x in given[:2]]
        grads.append(distribute_tensor(given[2], mesh, [Replicate()]))
        grads.append(DTensor.from_local(given[3] / mesh.size(), mesh, [Partial()]))
        parameters = [torch.zeros_like(x) for x in grads]
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        found = so.clip_grad_norm_(parameters, 0.5, p).full_tensor()
        assert_close(found, norm * scale, equal_nan=True)
        expected = [x * 0.5 / norm for x in whole] if scale == scale else given
        assert_close([x.grad.full_tensor() for x in parameters], expected, equal_nan=True)


def check_sharded_tensors():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    failures = []
    for spec in (spec for spec in SPECS if not spec.batched):
        inputs, extras = spec.ordinary(torch.float32, shape=(5, 7))
        value, gradients = spec.evaluate(inputs, extras)
        for axis in (0, 1):

            def shard(x, axis=axis):
                return distribute_tensor(x, mesh, [Shard(axis) if x.ndim == 2 else Replicate()])

            try:
                sharded = [shard(x).requires_grad_() for x in inputs]
                got = spec.call(*sharded, *map(shard, extras)).full_tensor()
                found = torch.autograd.grad(got.sum(), sharded)
                assert_close([got, *(g.full_tensor() for g in found)], [value, *gradients])
            except Exception as error:
                failures.append(f"{spec.id}, axis {axis}: {error!r:.200}")
    assert not failures, "\n".join(failures)


def main(rank, size, store, *names):
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    timeout = datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", f"file://{store}", timeout, int(size), int(rank))
    for name in names:
        globals()[f"check_{name}"]()
        print(name, flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
