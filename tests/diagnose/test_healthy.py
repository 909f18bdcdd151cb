"""`detect` leaves a healthy program alone: its results, its graphs, its memory and its waits."""

import contextlib
import gc
import math
import weakref

import numpy as np
import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import jacobian

import safeops as so
from safeops._diagnose.loop import record

from .support import inf, leaf, nan, train_with


def same_under_detect(program, trace_from=None):
    """Returns the run, having checked that the program's result is the same to the bit."""
    torch.manual_seed(0)
    plain = program(), torch.rand(())
    torch.manual_seed(0)
    with so.detect(trace_from) as run:
        watched = program(), torch.rand(())
    torch.testing.assert_close(watched, plain, rtol=0, atol=0, equal_nan=True)
    return run


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_keeps_its_fast_path():
    def program():
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
        with torch.no_grad():
            padding = torch.tensor([[False, True], [False, False]])
            return model.eval()(torch.randn(2, 2, 8), src_key_padding_mask=padding)

    same_under_detect(program)


class Observed(nn.Module):
    """Keeps infinities on purpose, in each way that people do."""

    def __init__(self):
        super().__init__()
        self.calls, self.scores = 0, nn.Parameter(torch.tensor([0.0, 1.0, 2.0, -inf]))
        self.register_buffer("mask", torch.tensor([0.0, 0.0, 0.0, -inf]))
        self.register_buffer("lowest", torch.tensor(inf))
        self.register_buffer("unset", torch.tensor(nan))

    def forward(self, resets):
        self.calls += 1
        self.lowest.copy_(self.lowest.minimum(self.scores.detach()[0]))
        if resets:
            self.lowest.fill_(inf)
            self.scores.data[2] = -inf
        return (self.scores + self.mask).softmax(0)[0]


@pytest.mark.parametrize("trace_from", [0, None])
def test_infinities_on_purpose(trace_from):
    def program():
        model = Observed()
        optimizer = torch.optim.AdamW(model.parameters())
        train_with(optimizer, lambda step: model(resets=step % 3 == 2), 7)
        return model.state_dict(), model.calls

    assert not same_under_detect(program, trace_from).reports


def test_an_optimizer_whose_state_starts_at_infinity():
    class Cautious(torch.optim.SGD):
        def step(self):
            (weight,) = self.param_groups[0]["params"]
            self.state[weight].setdefault("least", torch.full_like(weight, inf))
            super().step()

    weight = leaf(1.0)
    with so.detect() as run:
        train_with(Cautious([weight]), lambda _: weight.square())
    assert (run.updates, run.reports) == (5, [])


def test_a_finite_loss_and_gradient_beyond_float32():
    mass = leaf(0.0, dtype=torch.float64)
    with so.detect():
        train_with(torch.optim.Adam([mass], 1.0), lambda _: (mass - 1e40).square(), 2)
    assert mass.item() == pytest.approx(2)


def test_a_program_that_cleans_its_gradients():
    def program():
        x = leaf(0.0, 4.0)
        optimizer = torch.optim.SGD([x])
        optimizer.register_step_pre_hook(
            lambda *_: x.grad.nan_to_num_(0.0, 0.0, 0.0) is None or None
        )
        train_with(optimizer, lambda _: x.sqrt().sum())
        return x

    assert not same_under_detect(program).reports


@pytest.mark.parametrize("trace_from", [0, None])
def test_a_gradient_penalty_under_a_scaler_of_a_class_made_later(trace_from):
    def program():
        class Scaler(torch.amp.GradScaler):
            def scale(self, outputs):
                if self._scale is None:
                    self._lazy_init_scale_growth_tracker(outputs.device)
                return (outputs * self._scale).to(outputs.dtype)

        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        optimizer, scaler = torch.optim.Adam(model.parameters()), Scaler("cpu", 2.0**17)
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(torch.randn(9, 8)).float(), torch.randn(9, 1) + 2)
            scaled = torch.autograd.grad(scaler.scale(loss), model.parameters(), create_graph=True)
            loss = loss + sum((g / scaler.get_scale()).square().sum() for g in scaled).sqrt()
            scaler.scale(loss.half()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert loss.isfinite()
        assert scaler.get_scale() < 2**15
        return model.state_dict()

    run = same_under_detect(program, trace_from)
    assert (run.updates, run.skipped, run.reports) == (8, 0, [])


class Doubled(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)


def with_a_break(model, x):
    y = model(x)
    torch._dynamo.graph_break()
    return D.Normal(y, 1.0).log_prob(x).mean()


def whole_step(model, x, optimizer):
    model.zero_grad()
    model(x).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


@pytest.mark.parametrize(
    "what",
    [
        "module",
        "in place",
        "function",
        pytest.param("optimizer", marks=pytest.mark.exhaustive),
        pytest.param("step", marks=pytest.mark.exhaustive),
    ],
)
def test_the_same_graphs_are_compiled_and_run(what):
    def program(contexts, has_hook):
        torch._dynamo.reset()
        torch.manual_seed(0)
        graphs, runs = [], []

        def backend(graph, _):
            graphs.append([node.target for node in graph.graph.nodes if "call" in node.op])
            return lambda *inputs: runs.append(1) or graph(*inputs)

        model, x = Doubled(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(3, 2)
        if has_hook:
            model[0].register_forward_hook(lambda *call: 2 * call[2])
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
        forward = torch.compile(model, backend=backend) if what == "module" else model
        if what == "in place":
            model.compile(backend=backend)
        if what == "optimizer":
            optimizer.step = torch.compile(optimizer.step, backend=backend)
        loss = torch.compile(with_a_break, backend=backend) if what == "function" else with_a_break
        for context in contexts:
            with context():
                if what == "step":
                    for _ in range(3):
                        torch.compile(whole_step, backend=backend)(model, x, optimizer)
                else:
                    train_with(optimizer, lambda _: loss(forward, x), 3)
        return list(map(len, graphs)), len(runs), model.state_dict()

    off, on = contextlib.nullcontext, so.detect
    cases = [([on, on], True)] + [([off, on, off], False)] * (what in ("module", "in place"))
    for contexts, has_hook in cases:
        plain, watched = program([off] * len(contexts), has_hook), program(contexts, has_hook)
        assert plain[0]
        assert watched[:2] == plain[:2]
        torch.testing.assert_close(watched[2], plain[2], rtol=0, atol=0)


def test_no_activation_inside_a_module_and_no_graph_is_kept():
    model, seen = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)), []
    model[1].register_forward_hook(
        lambda *call: seen.append(weakref.ref(call[2].untyped_storage()))
    )
    with so.detect():
        model(torch.ones(2)).exp()
        model(torch.ones(2)).exp().backward()
        assert [storage() for storage in seen] == [None, None]


@pytest.mark.parametrize("has_grad", [False, True])
def test_a_long_evaluation_stays_within_the_limit(has_grad, monkeypatch):
    for name, limit in ("LIMIT", 400_000), ("_FOR_ENTRIES", 100_000), ("_FOR_OUTPUTS", 50_000):
        monkeypatch.setattr(record, name, limit)
    model, storages, counts = nn.Linear(100, 100), [], []
    with so.detect(), torch.set_grad_enabled(has_grad):
        for batch in range(601):
            x = torch.from_numpy(np.ones((25, 100), "float32"))
            y = model(x)
            (y - x).mean().item()
            storages += [weakref.ref(tensor.untyped_storage()) for tensor in (x, y)]
            storages = [storage for storage in storages if storage() is not None]
            assert sum(storage().nbytes() for storage in storages) <= 400_000
            if batch % 300 == 0:
                gc.collect()
                counts.append(len(gc.get_objects()))
    assert counts[2] - counts[1] < 500


@pytest.mark.exhaustive
def test_memory_is_flat_over_10000_steps():
    model, counts = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), []

    def loss(step):
        if step in (2000, 10_000):
            gc.collect()
            counts.append(len(gc.get_objects()))
        return model(torch.randn(4, 2)).square().mean()

    with so.detect():
        train_with(model, loss, 10_001)
    assert counts[1] - counts[0] < 300


def test_a_model_that_the_program_deletes_is_freed():
    with so.detect():
        trained, evaluated = nn.Linear(2, 2), nn.Linear(2, 2)
        train_with(trained, lambda _, model=trained: model(torch.ones(2)).sum())
        with torch.no_grad():
            evaluated(torch.ones(2))
        weights = [weakref.ref(model.weight) for model in (trained, evaluated)]
        del trained, evaluated
        gc.collect()
        assert [weight() for weight in weights] == [None, None]


def test_torchs_own_tools_still_work():
    def program():
        model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval(), torch.randn(3, 2)
        model(x), model[0].weight.sum()
        torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.ones(2, 2)))
        loader = torch.utils.data.DataLoader(x, 3, shuffle=True)
        with torch.device("meta"):
            shape = nn.Linear(2, 2)(torch.ones(2)).shape
        scripted = getattr(torch.jit, "script", lambda module: module)(model)
        train_with(scripted, lambda _: scripted(x).sum(), 2)
        return [
            torch.fx.symbolic_trace(model[0])(x),
            torch.func.vmap(torch.func.grad(lambda row: model[0](row).sum()))(x),
            model(next(iter(loader))),
            (x.to_sparse() * 2).to_dense(),
            shape,
            jacobian(torch.sin, x[0], vectorize=True, strategy="forward-mode"),
        ]

    same_under_detect(program)


@pytest.fixture
def waits(monkeypatch):
    found = []
    for name in "item", "tolist", "__bool__", "__float__", "numpy":
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, read=read: found.append(1) or read(x))
    return found


def test_two_waits_for_each_update(waits):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), Observed())
    optimizer, counts = torch.optim.SGD(model.parameters(), momentum=0.9), []
    with so.detect():
        for _ in range(4):
            waits.clear()
            optimizer.zero_grad()
            for _ in range(3):
                (model[:2](torch.randn(4, 2)).sum() + model[2](resets=False)).backward()
            optimizer.step()
            counts.append(len(waits))
    assert counts[1:] == [2, 2, 2]  # the first also finds the infinities


def test_an_update_by_hand_waits_once_and_may_clean_its_gradients(waits):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 1, bias=False))
    with so.detect() as run:
        for size in 1.0, 1.0, 0.0, 1.0, 0.0:
            waits.clear()
            model.zero_grad()
            model(torch.full((2,), size)).square().sqrt().backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad.nan_to_num(0.0, 0.0, 0.0)
            assert len(waits) == 1 or run.reports or size == 0
    assert [report.op for report in run.reports] == ["sqrt"]


def test_no_wait_during_graph_capture(waits, monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters())
    with so.detect() as run, monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        train_with(optimizer, lambda _: model(torch.ones(2, 2)).sum() * math.nan, 2)
        so.guard(lambda: model(torch.ones(2, 2)).sum())
        assert (waits, run.updates) == ([], 0)
