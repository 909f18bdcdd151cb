"""`detect` under loops that Hugging Face's Trainer and Lightning own, and under other libraries."""

import contextlib
import copy
import os
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import safeops as so

from .support import assert_blames, marked_line, train_with

# Their imports take seconds, which only one worker should spend.
pytestmark = [pytest.mark.xdist_group("frameworks"), pytest.mark.filterwarnings("ignore")]

BAD_STEP, ACCUMULATED, STEPS = 2, 2, 4


@pytest.fixture(autouse=True)
def no_launch_is_left():
    with mock.patch.dict(os.environ), mock.patch("sys.excepthook", sys.excepthook):
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def weights(value):
    """One for each micro-batch. A weight of 0 spoils the gradients, a negative one the loss."""
    bad = BAD_STEP * ACCUMULATED + 1
    return [value if number == bad else 1.0 for number in range(STEPS * ACCUMULATED)]


def weighted(loss, weight):
    return (loss.float() * weight.float().mean()).sqrt()  # cause


def run_trainer(value, directory, steps=STEPS, **options):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    data = [{"input_ids": torch.randint(16, (6,)), "weight": w} for w in weights(value)]

    class Trainer(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(data)

        def compute_loss(self, model, inputs, **_):
            tokens = inputs["input_ids"]
            return weighted(model(input_ids=tokens, labels=tokens).loss, inputs["weight"])

    arguments = transformers.TrainingArguments(
        directory,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ACCUMULATED,
        max_steps=steps,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,
        disable_tqdm=True,
        **options,
    )
    return model, Trainer(model, arguments, train_dataset=data).train


def run_lightning(value, directory, steps=STEPS, compiled=False, scaled=False, **options):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 1))

        def training_step(self, batch):
            return weighted(self.body(batch[0]).square().mean() + 1, batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    torch.manual_seed(0)
    model = Module()
    if compiled:
        model.body.compile(backend="aot_eager")
    if scaled:
        scaler = torch.amp.GradScaler("cpu", 2.0**10)
        options["plugins"] = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    data = torch.utils.data.DataLoader([(torch.randn(3), w) for w in weights(value)])
    trainer = lightning.Trainer(
        accelerator="cpu",
        default_root_dir=directory,
        max_steps=steps,
        accumulate_grad_batches=ACCUMULATED,
        gradient_clip_val=1.0,
        barebones=True,
        **options,
    )
    return model, lambda: trainer.fit(model, data)


RUNS = [
    pytest.param(run_trainer, {}, id="Trainer"),
    pytest.param(run_trainer, {"bf16": True, "gradient_checkpointing": True}, id="Trainer-bf16"),
    pytest.param(run_lightning, {}, id="Lightning"),
    pytest.param(run_lightning, {"precision": "bf16-mixed"}, id="Lightning-bf16"),
    pytest.param(run_lightning, {"scaled": True}, id="Lightning-GradScaler"),
    pytest.param(run_lightning, {"compiled": True}, id="Lightning-compiled"),
    pytest.param(
        run_lightning, {"strategy": "ddp"}, id="Lightning-DDP", marks=pytest.mark.exhaustive
    ),
]


@pytest.mark.parametrize(("run", "options"), RUNS)
def test_it_names_the_line_and_leaves_the_weights_good(run, options, tmp_path):
    good, train = run(1.0, tmp_path, steps=BAD_STEP, **options)
    train()
    # A single step that a scaler skips is not replayed, so only tracing finds its gradient.
    traced = BAD_STEP if options.get("scaled") else None
    for value, phase, trace_from in (0.0, "backward", traced), (-1.0, "forward", None):
        model, train = run(value, tmp_path, **options)
        start = copy.deepcopy(model.state_dict())
        with pytest.raises(so.NonFiniteError) as caught, so.detect(trace_from):
            train()
        assert_blames(caught.value.report, "sqrt", phase, weighted)
        assert caught.value.report.step == BAD_STEP
        bound = 1e-6 if options.get("compiled") else 0
        torch.testing.assert_close(model.state_dict(), good.state_dict(), rtol=0, atol=bound)
        assert not all(map(torch.equal, start.values(), model.state_dict().values()))


@pytest.mark.parametrize("run", [run_trainer, run_lightning])
def test_a_healthy_run_is_the_same_to_the_bit(run, tmp_path):
    (plain, train), (watched, train_again) = run(1.0, tmp_path), run(1.0, tmp_path)
    train()
    with so.detect() as seen:
        train_again()
    assert (seen.updates, seen.reports) == (STEPS, [])
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("run", [run_trainer, run_lightning])
def test_a_bad_update_is_skipped(run, tmp_path):
    model, train = run(-1.0, tmp_path)
    with so.detect(on_fault="skip", save=tmp_path / "step.pt") as seen:
        train()
    assert (seen.updates, seen.skipped, len(seen.reports)) == (STEPS, 1, 1)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    (state,) = torch.load(tmp_path / "step.pt", weights_only=True)["modules"].values()
    assert state.keys() == model.state_dict().keys()


def test_a_fault_inside_a_package_names_the_module_and_the_users_own_line(tmp_path):
    model, train = run_trainer(1.0, tmp_path)
    model.model.embed_tokens.weight.data.zero_()
    model.model.layers[0].input_layernorm.variance_epsilon = 0.0
    with pytest.raises(so.NonFiniteError) as caught, so.detect(verify=False):
        train()
    report = caught.value.report
    assert (report.op, report.module) == ("rsqrt", "model.layers.0.input_layernorm")
    assert f"called from {__file__}:" in str(report)
    assert "in transformers, so" in report.suggestion
    assert f"Your own nearest line is {__file__}:" in report.suggestion


def test_lightning_with_two_optimizers(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Pair(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.parts = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])

        def training_step(self, batch):
            for part, optimizer, w in zip(self.parts, self.optimizers(), batch[1:], strict=True):
                optimizer.zero_grad()
                self.manual_backward(weighted(part(batch[0]).square().mean() + 1, w))
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in self.parts]

    model = Pair()
    data = torch.utils.data.DataLoader([(torch.ones(3), 1.0, w) for w in (1.0, 0.0, 1.0)])
    trainer = lightning.Trainer(accelerator="cpu", default_root_dir=tmp_path, barebones=True)
    with pytest.raises(so.NonFiniteError) as caught, so.detect():
        trainer.fit(model, data)
    assert_blames(caught.value.report, "sqrt", "backward", weighted)
    assert caught.value.report.step == 3
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def run_stable_baselines(value):
    sb3, gymnasium = pytest.importorskip("stable_baselines3"), pytest.importorskip("gymnasium")

    class Features(sb3.common.torch_layers.BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 3)
            self.gain, self.weight = nn.Parameter(torch.ones(())), torch.ones(())

        def forward(self, observations):
            return observations * weighted(self.gain, self.weight)

    options = {"features_extractor_class": Features, "net_arch": [8]}
    environment = gymnasium.make("Pendulum-v1")
    agent = sb3.PPO(
        "MlpPolicy",
        environment,
        n_steps=16,
        batch_size=8,
        policy_kwargs=options,
        seed=0,
        device="cpu",
    )
    agent.learn(16)
    agent.policy.features_extractor.weight.fill_(value)
    agent.learn(16)
    return agent.policy.state_dict()


def run_gpytorch(value):
    gpytorch = pytest.importorskip("gpytorch")

    class Process(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
            self.mean, self.weight = nn.Parameter(torch.ones(())), torch.ones(())

        def forward(self, x):
            mean = weighted(self.mean, self.weight).expand(len(x))
            return gpytorch.distributions.MultivariateNormal(mean, self.kernel(x))

    x = torch.linspace(0, 1, 12)
    model = Process(x, x.sin())
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def loss(step):
        model.weight.fill_(value if step == BAD_STEP else 1.0)
        return -evidence(model(x), x.sin())

    train_with(torch.optim.Adam(model.parameters(), 0.1), loss)
    return model.state_dict()


def run_geometric(value):
    geometric = pytest.importorskip("torch_geometric")

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.norm = geometric.nn.GCNConv(3, 4), geometric.nn.BatchNorm(4)

        def forward(self, graph):
            graph.x = self.norm(self.convolution(graph.x, graph.edge_index))
            pooled = geometric.nn.global_mean_pool(graph.x, graph.batch)
            return weighted(pooled.square().mean() + 1, graph.weight)

    edges = torch.tensor([[0, 1], [1, 2]])
    graphs = [
        geometric.data.Data(torch.randn(3, 3), edges, weight=torch.tensor([weight]))
        for weight in weights(value)
    ]
    model, batches = Network(), iter(geometric.loader.DataLoader(graphs))
    train_with(model, lambda _: model(next(batches)), len(graphs))
    return model.state_dict()


def test_a_high_rate_is_blamed_though_the_nan_surfaces_in_a_package():
    sb3 = pytest.importorskip("stable_baselines3")
    agent = sb3.PPO("MlpPolicy", "Pendulum-v1", 30, 64, 16, seed=0, device="cpu")
    with pytest.raises((so.NonFiniteError, ValueError)), so.detect() as seen:
        agent.learn(2000)
    assert seen.reports[0].cause == "divergence"
    assert "lower the learning rate of Adam from 30" in seen.reports[0].suggestion


def test_a_packages_own_exception_over_a_value_gets_a_report():
    gpytorch = pytest.importorskip("gpytorch")
    from linear_operator.utils.errors import NotPSDError

    x = torch.linspace(0, 1, 40)
    kernel = gpytorch.kernels.RBFKernel()

    def loss(_):
        factor = (1e6 * kernel(x)).cholesky()  # cause
        return factor.to_dense().sum()

    with pytest.raises(NotPSDError) as caught, so.detect():
        train_with(kernel, loss)
    (note,) = caught.value.__notes__
    assert "cholesky" in note and "{}:{}".format(*marked_line(loss)) in note


LIBRARIES = [
    run_stable_baselines,
    run_gpytorch,
    pytest.param(run_geometric, marks=pytest.mark.exhaustive),
]


@pytest.mark.parametrize("run", LIBRARIES)
def test_a_librarys_healthy_run_is_the_same_to_the_bit(run):
    states = []
    for context in so.detect(), so.detect(0), contextlib.nullcontext():
        torch.manual_seed(0)
        with context as seen:
            states.append(run(1.0))
        assert seen is None or (seen.updates and not seen.reports)
    torch.testing.assert_close(states[0], states[2], rtol=0, atol=0)


@pytest.mark.parametrize("run", LIBRARIES)
@pytest.mark.parametrize(("value", "phase"), [(0.0, "backward"), (-1.0, "forward")])
def test_a_fault_under_a_library(run, value, phase):
    with pytest.raises((so.NonFiniteError, ValueError, RuntimeError)), so.detect() as seen:
        run(value)
    assert_blames(seen.reports[0], "sqrt", phase, weighted)
    assert seen.reports[0].verified == (value == 0 or None)
