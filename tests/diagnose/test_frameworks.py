"""`detect` under loops that Hugging Face's Trainer and Lightning own."""

import copy

import pytest
import torch
from torch import nn

import safeops as so

from .support import assert_blames

# Their imports take seconds, which only one worker should spend.
pytestmark = [pytest.mark.xdist_group("frameworks"), pytest.mark.filterwarnings("ignore")]

BAD_STEP, ACCUMULATED, STEPS = 2, 2, 4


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
]


@pytest.mark.parametrize(("run", "options"), RUNS)
def test_it_names_the_line_and_leaves_the_weights_good(run, options, tmp_path):
    good, train = run(1.0, tmp_path, steps=BAD_STEP, **options)
    train()
    for value, phase, trace_from in (0.0, "backward", 0), (-1.0, "forward", BAD_STEP):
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
def test_a_run_that_is_only_checked_says_where_to_trace(run, tmp_path):
    model, train = run(0.0, tmp_path)
    with pytest.raises(so.NonFiniteError, match=f"trace_from={BAD_STEP}"), so.detect(None):
        train()
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_fault_inside_a_package_names_the_module_and_the_users_own_line(tmp_path):
    model, train = run_trainer(1.0, tmp_path)
    model.model.embed_tokens.weight.data.zero_()
    model.model.layers[0].input_layernorm.variance_epsilon = 0.0
    with pytest.raises(so.NonFiniteError) as caught, so.detect():
        train()
    report = caught.value.report
    assert (report.op, report.module) == ("rsqrt", "model.layers.0.input_layernorm")
    assert f"called from {__file__}:" in str(report)
    assert "installed package" in report.suggestion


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
