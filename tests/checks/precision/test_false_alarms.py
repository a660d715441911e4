"""What looks like 16-bit trouble and is none stays quiet, and the real trouble beside it is still told."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from devicesafe.lightning import DeviceSafe
from tests.support.helpers import aten, loader
from tests.support.training import Training, data, fit, line_of, with_scaler


def eye():
    return torch.eye(8)


def contrastive(mask):
    def step(module, x):
        features = F.normalize(module.net(x).float()).to(x.dtype)
        module.logits = mask(features @ features.t() * 30)
        return F.cross_entropy(module.logits.float(), torch.arange(8).roll(1))

    return step


MASKS = {
    "product": lambda logits: logits - eye() * 1e9,
    "product in place": lambda logits: logits - eye().mul_(1e5),
    "booleans": lambda logits: logits - eye().bool() * 1e9,
    "cast": lambda logits: logits - (eye().float() * 1e9).half(),
    "largest number": lambda logits: -(logits + eye() * torch.finfo(torch.float16).max),
    "ones": lambda logits: logits.where(eye() == 0, -(torch.ones_like(logits) * 9e15)),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_made_of_a_huge_constant_is_no_overflow(mask):
    module = Training(step=contrastive(mask))
    assert not fit(module, data(2), "16-true")
    assert module.logits.diagonal().isinf().all()


OVERFLOWS = {
    "product": lambda logits: logits * 1e5,
    "cast": lambda logits: (logits.float() * 1e9).half(),
    "count": lambda logits: torch.ones(300, 300).sum(),
    "one number": lambda logits: torch.ones(()) * 1e5,
}


@pytest.mark.parametrize("overflow", OVERFLOWS.values(), ids=OVERFLOWS)
def test_an_overflow_beside_a_mask_is_told(overflow):
    def mask(logits):
        masked = logits - eye() * 1e9
        assert overflow(logits).isinf().any()
        return masked

    assert line_of(overflow) in fit(Training(step=contrastive(mask)), data(1), "16-true")["overflow"].message


def test_a_mask_that_spoils_the_loss_is_told():
    def mask(logits):
        return logits - torch.ones(8, 8).triu() * 1e9

    assert line_of(mask, 1) in fit(Training(step=contrastive(mask)), data(1), "16-true")["overflow"].message


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3))))


def clamped(x):
    return x.pow(3).div_(4).clamp_(-6, 6)


def scaled_back(x):
    return torch.tanh(x.pow(3) * 1e-3 * 1e-3)


def also_summed(x):
    cube = x.pow(3)
    return cube.tanh() + x / cube.abs().sum().sqrt() * 1e3


def clamped_too_wide(x):
    return (x.pow(3) / 100).clamp(-2000, 2000)


@pytest.mark.parametrize("layer", [gelu, clamped, scaled_back, also_summed, clamped_too_wide])
def test_an_overflow_is_told_only_if_it_changes_a_result(layer):
    x = torch.linspace(-10, 50, 16).half()
    assert x.pow(3).isinf().any()
    is_right = torch.allclose(layer(x).double(), layer(x.double()), rtol=0.01, atol=0.01)
    assert is_right == (layer in (gelu, clamped))
    module = Training(step=lambda module, batch: (module.net(batch).float() * layer(x).float() / 1e6).mean())
    assert list(fit(module, data(2), "16-true")) == ([] if is_right else ["overflow"])


def reporting(number):
    def step(module, x):
        out = module.net(x)
        module.number = number(out.detach(), x[:, 0] > 9)
        return (out - x).float().square().mean()

    return Training(step=step)


NAN_IN_FLOAT32_TOO = {
    "count": lambda out, none: (out[:, 0] * none).sum() / none.sum(),
    "cast count": lambda out, none: out[none].sum() / none.to(out.dtype).sum(),
    "in place": lambda out, none: out[none].sum().div_(none.sum()),
    "masked sums": lambda out, none: (out[:, 0] * none).sum() / (out[:, 1] * none).sum(),
    "ignored labels": lambda out, none: F.cross_entropy(out, torch.full((8,), -100)),
}


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("number", NAN_IN_FLOAT32_TOO.values(), ids=NAN_IN_FLOAT32_TOO)
def test_a_reported_nan_that_float32_gives_too_is_quiet(number, precision):
    assert number(torch.randn(8, 16), torch.zeros(8, dtype=torch.bool)).isnan()
    module = reporting(number)
    assert not fit(module, data(2), precision)
    assert module.number.isnan()


def correlation(out, none):
    first, second = (column - column.mean() for column in (out[:, :2] / 10 + 1000).unbind(1))
    return (first * second).sum() / (first.norm() * second.norm())


def test_a_reported_nan_that_rounding_makes_is_told():
    assert correlation(torch.randn(8, 16), None).isfinite()
    assert line_of(correlation, 2) in fit(reporting(correlation), data(2), "bf16-mixed")["made-nan"].message


def test_a_loss_that_is_nan_in_float32_too_is_told_and_not_blamed_on_16_bits():
    module = Training(step=lambda module, x: NAN_IN_FLOAT32_TOO["count"](module.net(x), x[:, 0] > 9))
    message = fit(module, data(1), "bf16-mixed")["made-nan"].message
    assert "16 bits are not the cause" in message
    assert "bfloat16" not in message


@pytest.fixture
def padded_attention():
    """Give the CPU a memory-efficient attention which, like CUDA's, pads its logsumexp with infinity."""
    calls = []

    def plain(q, k, v):
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        return (scores.softmax(-1) @ v.float()).to(q.dtype), scores.logsumexp(-1)

    def forward(q, k, v, *args, **kwargs):
        out, logsumexp = plain(q, k, v)
        calls.append(F.pad(logsumexp, (0, -q.shape[-2] % 32), value=torch.inf))
        return out, calls[-1], torch.tensor(0), torch.tensor(0)

    def backward(grad, q, k, v, *args, **kwargs):
        weights = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).softmax(-1)
        of_weights = grad.float() @ v.float().mT
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        found = of_scores @ k.float(), of_scores.mT @ q.float(), weights.mT @ grad.float()
        return (*(each.to(q.dtype) for each in found), None)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
    library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
    yield calls
    library._destroy()


@pytest.mark.parametrize("overflows_later", [False, True])
def test_the_padding_of_saved_state_is_not_blamed(padded_attention, overflows_later):
    def step(module, x):
        heads = module.net(x).view(1, 1, 20, 16)
        out = aten._scaled_dot_product_efficient_attention(heads, heads, heads, None, True)[0]
        module.size = (out * (1e6 if overflows_later and module.index == 1 else 1)).norm()
        return out.float().square().mean()

    options = with_scaler()
    found = fit(Training(step=step), data(3, size=20), None, gradient_clip_val=1.0, **options)
    assert padded_attention[0].isinf().any()
    assert options["plugins"][0].scaler.get_scale() < 2.0**24
    assert [event.op for event in found.values()] == ["aten::mul"] * overflows_later


@pytest.mark.parametrize("nan_at", [None, 9])
def test_a_scalers_product_with_a_float16_loss_is_no_overflow(nan_at):
    def step(module, x):
        return module.net(x).abs().mean().add(torch.nan if module.index == nan_at else 1).view(1).half()

    options = with_scaler()
    found = fit(Training(step=step), data(14), None, **options)
    assert options["plugins"][0].scaler.get_scale() < 2.0**17
    assert [event.message[:29] for event in found.values()] == ["The loss of training step 10 "] * bool(nan_at)


class Stamped(pl.LightningModule):
    """Its batch is features, whose last column is a year, and timestamps."""

    def __init__(self, read):
        super().__init__()
        self.net, self.read = nn.Linear(3, 1), read

    def training_step(self, batch, index):
        return self.net(batch[0][:, :3]).square().mean() + self.read(*batch, index) * 1e-9

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def stamped():
    return loader(torch.randn(32, 4) + torch.tensor([0, 0, 0, 2000]), 1.7e9 + 60 * torch.arange(32.0), batch_size=8)


READS = {
    "nothing": (lambda x, stamps, index: 0, None),
    "its shape": (lambda x, stamps, index: torch.zeros_like(stamps).sum() + len(stamps), None),
    "the tensor": (lambda x, stamps, index: stamps.sum(), "batch[1]"),
    "the column": (lambda x, stamps, index: x[:, 3].sum(), "batch[0]"),
    "a row": (lambda x, stamps, index: x[2].sum(), "batch[0]"),
    "in a later step": (lambda x, stamps, index: stamps.sum() if index > 1 else 0, "batch[1]"),
}


@pytest.mark.parametrize(("read", "subject"), READS.values(), ids=READS)
def test_a_rounded_batch_is_told_only_if_the_step_reads_it(read, subject):
    found = fit(Stamped(read), stamped(), "bf16-true")
    assert [(event.code, event.subject) for event in found.values()] == [("batch-rounded", subject)] * bool(subject)


def test_a_rounded_batch_that_a_hook_reads_is_told():
    class Deriving(Stamped):
        def on_after_batch_transfer(self, batch, index):
            return [batch[0] + (batch[1] - 1.7e9)[:, None] / 1e9, batch[1]]

    assert "'bf16-mixed'" in fit(Deriving(READS["nothing"][0]), stamped(), "bf16-true")["batch-rounded"].message


@pytest.mark.once
def test_compiled_code_is_taken_to_read_the_batch():
    read = torch.compile(lambda x, stamps, index: stamps.sum(), backend="eager")
    assert "batch-rounded" in fit(Stamped(read), stamped(), "bf16-true")


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_mixed_precision_is_not_advised_under_deepspeed(precision):
    class WithoutEngine(pl.plugins.DeepSpeedPrecision):
        backward, optimizer_step = pl.plugins.Precision.backward, pl.plugins.Precision.optimizer_step

    module = Stamped(READS["the tensor"][0]).bfloat16()
    found = fit(module, stamped(), None, DeviceSafe(), plugins=[WithoutEngine(precision)])
    assert "Mixed precision is no cure" in found["batch-rounded"].message
