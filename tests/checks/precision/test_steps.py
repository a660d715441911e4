"""16-bit training that goes wrong is told, with default options, and sound runs stay quiet."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import devicesafe
from devicesafe.lightning import DeviceSafe
from tests.support.helpers import WARNINGS, events, python
from tests.support.training import InPlace, Training, adamw, data, fit, line_of, with_scaler


class Norm(nn.Module):
    def forward(self, x):
        return x * (x * 300).pow(2).mean(-1, keepdim=True).rsqrt()


def test_an_overflow_is_named_with_its_module_and_line_even_if_the_loss_stays_finite():
    module = Training(lambda: nn.Sequential(nn.Linear(16, 16), Norm()))
    event = fit(module, data(1), "16-true")["overflow"]
    assert (event.subject, event.op) == ("net.1", "aten::pow")
    assert line_of(Norm.forward, 1) in event.message
    devicesafe.events(clear=True)
    assert not fit(Training(lambda: nn.Sequential(nn.Linear(16, 16), Norm())), data(1), "bf16-true")


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("accumulate", [1, 4])
def test_adamw_in_float16_is_blamed_for_the_nan(foreach, accumulate):
    module = Training(optimizer=lambda weights: torch.optim.AdamW(weights, foreach=foreach))
    (event,) = fit(module, data(12), "16-true", accumulate_grad_batches=accumulate).values()
    assert not all(weight.isfinite().all() for weight in module.parameters())
    assert "addcdiv" in event.op
    assert event.subject.startswith("net.")
    assert "eps" in event.message


@pytest.mark.parametrize(("dtype", "code"), [(torch.float16, "overflow"), (torch.bfloat16, "updates-lost")])
def test_composer_is_told_too(dtype, code):
    composer = pytest.importorskip("composer")
    from tests.support import composer_models

    class Model(composer.ComposerModel):
        def __init__(self):
            super().__init__()
            self.net = Training().net.to(dtype)

        def forward(self, batch):
            return self.net(batch[0].to(dtype))

        def loss(self, outputs, batch):
            return (outputs - batch[0]).square().mean()

    model = Model()
    options = {"train_dataloader": data(10), "max_duration": "1ep", "optimizers": adamw(2e-5)(model.parameters())}
    composer_models.trainer(model, devicesafe.composer.DeviceSafe(), **options).fit()
    assert [event.code for event in events(*WARNINGS)] == [code]


def test_lost_updates_are_told_in_a_process_that_has_compiled_something():
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    assert list(fit(Training(optimizer=adamw(2e-5)), data(40), "bf16-true")) == ["updates-lost"]


def entropy(module, x):
    p = (module.net(x) + 8).sigmoid()
    return ((1 - p) * (1 - p).log()).float().mean()


def test_a_nan_from_a_probability_that_rounds_to_1():
    (event,) = fit(Training(step=entropy), data(3), "bf16-true").values()
    assert event.op == "aten::log"
    assert line_of(entropy, 2) in event.message
    devicesafe.events(clear=True)
    module = Training(step=entropy)
    assert not fit(module, data(3), "32-true")
    assert module.net[0].weight.isfinite().all()


def test_a_backward_op_is_blamed_only_if_no_scaler_catches_it():
    def steep(module, x):
        return (module.net(x).float() * 1e7).mean()

    def slow(weights):
        return torch.optim.SGD(weights, 1e-9)

    options = with_scaler()
    assert not fit(Training(step=steep, optimizer=slow), data(6), None, gradient_clip_val=1.0, **options)
    assert options["plugins"][0].scaler.get_scale() < 2.0**24
    (event,) = fit(Training(step=steep, optimizer=slow), data(3), "16-true").values()
    assert event.code == "overflow"
    assert "backward" in event.message


def late(module, x):
    return (module.net(x) * (60_000 if module.index == 20 else 1) * 4).float().square().mean() / 16


def test_a_later_step_is_told_by_its_number_and_the_advice_names_its_op():
    (event,) = fit(Training(step=late), data(30), "16-true").values()
    assert event.code == "loss-not-finite"
    assert "step 21 " in event.message
    assert "audit_budget=1" in event.message
    devicesafe.events(clear=True)
    (event,) = fit(Training(step=late), data(30), "16-true", DeviceSafe(audit_budget=1)).values()
    assert event.op == "aten::mul"
    assert line_of(late, 1) in event.message


def test_masks_of_minus_infinity_are_by_design():
    def masked(module, x):
        scores, upper = module.net(x)[:, :8], torch.ones(8, 8, dtype=torch.bool).triu(1)
        lowest = torch.finfo(x.dtype).min * upper.to(x.dtype)
        variants = (
            scores.masked_fill(upper, -torch.inf),
            scores + lowest + lowest,
            scores + (~upper).to(x.dtype).log(),
        )
        return sum((each.softmax(-1) @ x).float().square().mean() for each in variants)

    assert not fit(Training(step=masked), data(3), "16-true")
    assert not events("unchecked")


@pytest.mark.parametrize("is_expected", [False, True])
def test_a_nan_beside_the_loss_is_told_unless_the_code_expects_it(is_expected):
    def step(module, x):
        losses = (module.net(x) - x).square().mean(1)
        growth = (losses.detach() / 100 + 100 - 100).sum()
        part = growth / growth
        module.part = part.nan_to_num() if is_expected else part
        return losses.mean()

    assert list(fit(Training(step=step), data(3), "bf16-true")) == ([] if is_expected else ["made-nan"])


@pytest.mark.once
def test_a_compiled_steps_loss_is_still_read():
    module = Training(step=torch.compile(entropy, backend="eager"))
    assert list(fit(module, data(5), "bf16-mixed")) == ["loss-not-finite"]


class Replaced(InPlace):
    def add(self, loss):
        self.total = self.total + loss


class InHook(InPlace):
    def add(self, loss):
        pass

    def on_train_batch_end(self, outputs, batch, index):
        InPlace.add(self, outputs["loss"])


class InFloat32(InPlace):
    def add(self, loss):
        self.total = self.total.float() + loss


@pytest.mark.parametrize("cls", [InPlace, Replaced, InHook, InFloat32])
def test_a_total_that_has_stalled(cls):
    module = cls(optimizer=lambda weights: torch.optim.SGD(weights, 0))
    found = fit(module, data(300, size=1), "bf16-true")
    is_right = float(module.total) / 300 == pytest.approx(2, rel=0.01)
    assert is_right == (cls is InFloat32)
    assert list(found) == ([] if is_right else ["total-stalled"])
    assert is_right or line_of((Replaced if cls is Replaced else InPlace).add, 1) in found["total-stalled"].message


def test_a_total_that_grows_by_too_much():
    class Smaller(InPlace):
        def add(self, loss):
            self.total += loss * 0.6

    module = Smaller(optimizer=lambda weights: torch.optim.SGD(weights, 0))
    (event,) = fit(module, data(320, size=1), "bf16-true").values()
    assert float(module.total) / 320 > 1.05 * 1.2
    assert "adding 1.2 changes it by 2" in event.message


def test_lost_updates_are_told_with_their_share():
    module, start = Training(optimizer=adamw(2e-5)), Training().bfloat16()
    (event,) = fit(module, data(100), "bf16-true").values()
    still = torch.cat([(a == b).flatten() for a, b in zip(module.parameters(), start.parameters(), strict=True)])
    assert event.code == "updates-lost"
    assert event.subject == "AdamW"
    assert float(event.message.partition("%")[0]) / 100 == pytest.approx(float(still.float().mean()), abs=0.04)


class MasterWeights(torch.optim.Optimizer):
    """Sign descent on a float32 copy."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 2e-5})

    def new_value(self, weight, change):
        return self.state[weight].setdefault("copy", weight.float()).add_(change)

    def step(self, closure):
        closure()
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                weight.copy_(self.new_value(weight, -2e-5 * weight.grad.float().sign()))


class Stochastic(MasterWeights):
    def new_value(self, weight, change):
        bits = (weight.float() + change).view(torch.int32)
        return ((bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)).view(torch.float32)


class Nearest(MasterWeights):
    def new_value(self, weight, change):
        return weight + change


def warming_up(weights):
    optimizer = torch.optim.AdamW(weights, 3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1e-3 if step < 40 else 1)
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.parametrize("optimizer", [MasterWeights, Stochastic, warming_up, adamw(3e-3), Nearest])
def test_optimizers_that_lose_nothing_are_quiet(optimizer):
    assert list(fit(Training(optimizer=optimizer), data(80), "bf16-true")) == ["updates-lost"] * (optimizer is Nearest)


@pytest.mark.once
def test_devicesafe_run_tells_of_lost_updates_in_a_plain_loop(tmp_path):
    (tmp_path / "loop.py").write_text(
        "import torch\nnet = torch.nn.Linear(16, 16).bfloat16()\n"
        "optimizer = torch.optim.AdamW(net.parameters(), 2e-5)\n"
        "for _ in range(10):\n    net(torch.randn(4, 16).bfloat16()).sum().backward()\n    optimizer.step()\n"
    )
    printed = python("-m", "devicesafe", "run", "loop.py").stderr
    assert "did not move once in 9 steps" in printed
    assert "? script: This loop trains bfloat16" in printed


class Rotary(nn.Module):
    def __init__(self, positions):
        super().__init__()
        self.positions, self.linear = positions, nn.Linear(16, 16)
        self.register_buffer("frequencies", 1e4 ** -torch.arange(0, 1, 1 / 16))

    def cosines(self):
        return torch.outer(torch.arange(self.positions).float(), self.frequencies.float()).cos()

    def forward(self, x):
        return self.linear(x) * self.cosines()[-1].to(x.dtype)


@pytest.mark.parametrize("is_cast_early", [False, True])
@pytest.mark.parametrize("positions", [16, 1024])
def test_rotary_frequencies_matter_at_long_lengths(positions, is_cast_early):
    module = Training(lambda: Rotary(positions).bfloat16() if is_cast_early else Rotary(positions))
    found = fit(module, data(2), "bf16-true")
    error = float((module.net.cosines() - Rotary(positions).cosines()).abs().max())
    assert list(found) == ["constant-spoiled"] * (error > 0.1)
    assert (error > 0.1) == (positions == 1024)
    for event in found.values():
        told = float(event.message.partition("up to about ")[2].partition(". ")[0])
        assert event.subject == "net.frequencies"
        assert error / 2 < told < (8 if is_cast_early else 2) * error


@pytest.mark.parametrize(
    ("constant", "precision", "harm"),
    [
        (torch.arange(1000.0), "bf16-true", "distinct values"),
        (torch.linspace(1e-4, 0.02, 1000).neg().add(1).cumprod(0), "bf16-true", "into 1"),
        (torch.tensor(1e-8), "16-true", "to zero"),
        (torch.tensor([1e5]), "16-true", "infinity"),
        (torch.tensor([0.485, 0.456, 0.406]), "bf16-true", None),
        (torch.full((8, 8), -1e9).triu(1), "16-true", None),
        (torch.randn(64, 16).sin(), "bf16-true", None),
    ],
)
def test_constants_that_the_cast_spoils(constant, precision, harm):
    module = Training()
    module.register_buffer("constant", constant)
    found = fit(module, data(1), precision)
    assert [(event.subject, harm in event.message) for event in found.values()] == [("constant", True)] * bool(harm)


def test_options_turn_the_checks_off():
    for options in ({"audit": "never"}, {"ignore": "AdamW"}):
        assert not fit(Training(optimizer=adamw(2e-5)), data(10), "bf16-true", DeviceSafe(**options))


def language_model(name, **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        name, vocab_size=99, pad_token_id=0, bos_token_id=1, eos_token_id=2, **sizes
    )
    auto = {"distilbert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}.get(name, "AutoModelForCausalLM")

    def step(module, x):
        tokens = (x.float().abs() * 20).long().clamp(3, 98)
        return module.net(
            tokens, attention_mask=(torch.arange(16) < 9 + torch.arange(8)[:, None]).long(), labels=tokens
        ).loss

    return lambda: getattr(transformers, auto).from_config(config), step


@pytest.mark.once
def test_a_librarys_model_is_told_with_the_librarys_line():
    make, _ = language_model("llama", hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    module = Training(make, lambda module, x: module.net(tokens, labels=tokens).loss, adamw(3e-3))
    tokens = torch.randint(99, (1, 1024))
    (event,) = fit(module, data(1), "bf16-true").values()
    assert event.subject == "net.model.rotary_emb.inv_freq"
    assert "modeling_llama.py" in event.message


def resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        num_channels=1, embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=2
    )

    def step(module, x):
        images = x.view(-1, 1, 4, 4).repeat(1, 1, 4, 4)
        return module.net(images, labels=(x[:, 0] > 0).long()).loss

    return lambda: transformers.ResNetForImageClassification(config), step


ARCHITECTURES = {
    "gpt2": lambda: language_model("gpt2", n_embd=16, n_layer=1, n_head=2),
    "llama": lambda: language_model(
        "llama", hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2
    ),
    "distilbert": lambda: language_model("distilbert", dim=16, hidden_dim=32, n_layers=1, n_heads=2),
    "t5": lambda: language_model(
        "t5", d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
    ),
    "resnet": resnet,
}


@pytest.mark.once
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_sound_runs_of_real_architectures_are_quiet_and_unchanged(name, precision):
    weights = []
    for callback in (DeviceSafe(), pl.Callback()):
        module = Training(*ARCHITECTURES[name](), optimizer=adamw(3e-3)).train()
        options = with_scaler() if precision == "16-mixed" else {}
        assert not fit(module, data(36), None if options else precision, callback, **options)
        weights.append(module.state_dict())
    assert "precision-not-checked" not in {event.code for event in devicesafe.events()}
    torch.testing.assert_close(*weights, rtol=0, atol=0)
