import dataclasses
import re

import pytest
import torch
from torchmetrics import MeanSquaredError
from torchmetrics.classification import BinaryAUROC, BinaryF1Score

from devicesafe import testing
from tests.support.composer_models import Model, composer, data, evaluated, fitted, trainer
from tests.support.helpers import ROOT, WARNINGS, aten, events, loader, plus_one, python, scaled

DeviceSafe = pytest.importorskip("devicesafe.composer").DeviceSafe
CausalLMOutput = pytest.importorskip("transformers.modeling_outputs").CausalLMOutput
IS_OLD = composer.__version__ == "0.21.1"


@dataclasses.dataclass
class Outputs:
    logits: torch.Tensor


BROKEN_TODAY = {
    "labels on the model": (lambda m, batch, out, metric: metric.update(out, m.labels), None),
    "a model buffer": (lambda m, batch, out, metric: metric.update(out * m.shift, batch[1]), None),
    "nested outputs": (lambda m, batch, out, metric: metric.update(out["a"][0], batch[1]), lambda x: {"a": [x]}),
    "ModelOutput": (
        lambda m, batch, out, metric: metric.update(out.logits, batch[1]),
        lambda x: CausalLMOutput(logits=x),
    ),
    "dataclass": (lambda m, batch, out, metric: metric.update(out.logits, batch[1]), Outputs),
}


@pytest.mark.parametrize("fallback", ["auto", "always"])
@pytest.mark.parametrize(("update", "pack"), BROKEN_TODAY.values(), ids=BROKEN_TODAY)
def test_what_crashes_today_gives_the_cpus_value(update, pack, fallback):
    def model():
        return Model(MeanSquaredError, update, pack or (lambda x: x))

    if not IS_OLD:
        with pytest.raises((RuntimeError, AttributeError)):
            evaluated(model(), device="mps")
    assert evaluated(model(), DeviceSafe(fallback=fallback), device="mps") == pytest.approx(evaluated(model()))
    assert len(events("fallback")) == (fallback == "always")


def insists(model, batch, outputs, metric):
    metric.update(outputs, batch[1])
    assert outputs.is_cpu


def rarely(model, batch, outputs, metric):
    model.kept.append(1)
    metric.update(outputs.double().float() if len(model.kept) > 2 else outputs, batch[1])


COUNTS_ON_THE_CPU = {
    "numpy": lambda m, batch, out, metric: metric.update(torch.from_numpy(out.numpy()), batch[1]),
    "double": lambda m, batch, out, metric: metric.update(out.double(), batch[1].double()),
    "constant": lambda m, batch, out, metric: metric.update(out * torch.tensor([0.5]), batch[1]),
    "assertion": insists,
    "in a later batch": rarely,
}


@pytest.mark.parametrize("update", COUNTS_ON_THE_CPU.values(), ids=COUNTS_ON_THE_CPU)
def test_code_that_counts_on_cpu_tensors_keeps_working(update):
    right = evaluated(Model(MeanSquaredError, update))
    assert evaluated(Model(MeanSquaredError, update), DeviceSafe(), device="mps") == pytest.approx(right)
    assert len(events("fallback")) == 1


def test_tensors_that_update_metric_keeps_are_on_the_cpu_and_kept_once():
    elsewhere = []

    def update(model, batch, outputs, metric):
        model.kept.append(outputs)
        elsewhere.append((outputs * 2, "name"))
        metric.update(outputs, batch[1])

    model = Model(BinaryAUROC, update)
    evaluated(model, DeviceSafe(), device="mps")
    assert (torch.cat(model.kept).numpy() * 2 == torch.cat([pair[0] for pair in elsewhere]).numpy()).all()
    assert len(model.kept) == 4


@pytest.mark.parametrize("audit", ["auto", "never"])
def test_the_ops_of_update_metric_are_as_safe_as_before(audit):
    def model():
        return Model(MeanSquaredError, lambda m, batch, out, metric: metric.update(out.tanh(), batch[1]))

    with testing.inject(aten.tanh, scaled(2)) as fault:
        assert torch.ones(1, device="mps").tanh() > 1
        assert fault.calls
        assert evaluated(model(), DeviceSafe(audit=audit), device="mps") == pytest.approx(evaluated(model()))
    assert len(events("fallback")) == 1


@pytest.mark.parametrize("audit", ["auto", "never"])
def test_sound_metrics_keep_the_outputs_on_the_device(audit):
    seen = []

    def update(model, batch, outputs, metric):
        seen.append(outputs.device.type)
        metric.update(outputs, batch[1])

    run = trainer(Model(BinaryAUROC, update), DeviceSafe(audit=audit), device="mps")
    run.eval(data())
    assert seen == ["mps"] * 4
    assert not events(*WARNINGS, "move")
    assert isinstance(run.state.device, composer.devices.DeviceMPS)
    assert run.state.eval_metrics["eval"]["value"].compute().numpy() == evaluated(Model(BinaryAUROC))


@pytest.mark.parametrize(("make", "op"), [(BinaryAUROC, aten.cumsum), (BinaryF1Score, aten.eq)])
def test_a_planted_fault_in_training_and_in_evaluation(make, op):
    right = fitted(Model(make))[0]
    with testing.inject(op, plus_one if op is aten.cumsum else lambda real, *a, **k: ~real(*a, **k)) as fault:
        if op is aten.cumsum:
            assert fitted(Model(make), device="mps")[0] != pytest.approx(right, abs=1e-3)
        assert fitted(Model(make), DeviceSafe(), device="mps")[0] == pytest.approx(right)
        assert evaluated(Model(make), DeviceSafe(), device="mps") == pytest.approx(evaluated(Model(make)))
    assert fault.calls
    assert [e.subject for e in events("fallback")] == ["train_metrics.value", "eval_metrics.eval.value"]


def test_a_healthy_run_is_bit_identical():
    assert fitted(Model(BinaryAUROC), DeviceSafe(), device="mps") == fitted(Model(BinaryAUROC), device="mps")
    assert not events(*WARNINGS)


def test_only_the_watched_batches_are_copied_to_the_host():
    def copied(batches):
        run = trainer(Model(MeanSquaredError), DeviceSafe(audit_budget=0), device="mps")
        with testing.counting() as counts:
            run.eval(data(256 * batches, 256))
        return counts.to_host_bytes

    assert copied(8) > 256 * 4  # The first trainer checks a batch's ops, which then stay checked.
    assert 0 <= copied(40) - copied(8) < 32 * 256 * 4 / 2  # Composer's own bookkeeping, and not the outputs


def test_a_float64_batch():
    batches = loader(torch.randn(8, 4, dtype=torch.float64), torch.rand(8, dtype=torch.float64))
    right = evaluated(Model(MeanSquaredError), batches=batches)
    assert evaluated(Model(MeanSquaredError), DeviceSafe(), batches=batches, device="mps") == pytest.approx(right)


def test_the_device_is_put_back_after_an_exception():
    run = trainer(Model(BinaryAUROC, lambda *args: {}["mine"]), DeviceSafe(), device="mps")
    device = run.state.device
    with pytest.raises(KeyError, match="mine"):
        run.eval(data())
    assert run.state.device is device
    assert "tensor_to_device" not in vars(device)
    assert not events("fallback")


def test_the_flan_t5_example():
    printed = python(ROOT / "examples/composer_flan_t5.py", "--batches", 2).stdout
    rows = {row[0]: row[1:] for line in printed.splitlines() if len(row := re.split(r"\s{2,}", line.strip())) > 1}
    default, never = rows["mps, DeviceSafe()"], rows['mps, DeviceSafe(audit="never")']
    for row in (default, never):
        assert list(map(float, row[:2])) == pytest.approx(list(map(float, rows["cpu"][:2])), abs=1e-4)
    if IS_OLD:
        assert "different devices" in rows["mps, stock"][0]
    else:
        stock, never = (int(row[2].replace(",", "")) for row in (rows["mps, stock"], never))
        assert never < stock / 100
