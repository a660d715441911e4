"""The metrics of torcheval and Ignite."""

import copy
import pickle

import pytest
import torch
from sklearn import metrics

import devicesafe
from devicesafe import wrap
from devicesafe.lightning import DeviceSafe
from tests.support.helpers import events, loader, python, trainer
from tests.support.metric_steps import Calling, far_from_zero, in_a_step

torcheval = pytest.importorskip("torcheval.metrics")
ignite = pytest.importorskip("ignite.metrics")

LIBRARIES = {
    "torcheval": (torcheval.MeanSquaredError, lambda metric, *batch: metric.update(*batch)),
    "ignite": (lambda: ignite.MeanSquaredError(output_transform=tuple), lambda metric, *batch: metric.update(batch)),
}
each_library = pytest.mark.parametrize(("make", "update"), LIBRARIES.values(), ids=LIBRARIES)


def overflowing():
    return torch.tensor([300.0, 1]).half(), torch.zeros(2).half()


@each_library
def test_wrap_works_in_place_and_copies_stay_wrapped_and_pickles_do_not(make, update):
    metric = make()
    assert wrap(metric) is metric
    assert isinstance(metric, type(make()))
    saved = pickle.dumps(metric)
    for each, value in ((copy.deepcopy(metric), 45_000.5), (metric, 45_000.5), (pickle.loads(saved), float("inf"))):
        assert update(each, *overflowing()) in (None, each)
        assert float(each.compute()) == value
    assert b"devicesafe" not in saved
    assert [event.subject for event in events("upcast")] == ["MeanSquaredError"]


@each_library
def test_float32_is_untouched_and_uint8_is_right(make, update):
    a, b = torch.randn(2, 100)
    stock, ours = make(), wrap(make())
    for metric in (stock, ours):
        update(metric, a, b)
    assert stock.compute() == ours.compute()
    assert not devicesafe.events()
    a, b = torch.randint(256, (2, 100), dtype=torch.uint8)
    ours.reset()
    update(ours, a, b)
    assert float(ours.compute()) == pytest.approx(metrics.mean_squared_error(a.double(), b.double()))


@each_library
def test_the_callback_finds_those_that_are_kept_and_those_that_are_made_later(make, update):
    target = 2000 + 3 * torch.randn(256)
    data = target + torch.randn(256), target

    def work(module, batch):
        if len(module.kept) == 1:
            module.kept.append(make())
        for metric in module.kept:
            update(metric, *batch)

    def values(*callbacks):
        module = Calling(work)
        module.kept = [make()]
        trainer(*callbacks, precision="bf16-true").validate(module, loader(*data), verbose=False)
        return [float(metric.compute()) for metric in module.kept]

    right = pytest.approx([metrics.mean_squared_error(*data)] * 2, rel=1e-5)
    assert values(DeviceSafe()) == right
    assert values() != right
    assert {event.subject for event in events("upcast")} == {"kept.0", "MeanSquaredError"}


def test_the_callback_protects_torchevals_functions_however_they_were_imported():
    r2_score, (preds, target) = torcheval.functional.r2_score, far_from_zero()
    right, code = metrics.r2_score(target.double(), preds.double()), r2_score.__wrapped__.__code__
    assert abs(float(in_a_step(lambda: r2_score(preds, target))) - right) > 0.1
    assert float(in_a_step(lambda: r2_score(preds, target), DeviceSafe())) == pytest.approx(right, abs=1e-4)
    assert [event.subject for event in events("upcast")] == ["r2_score"]
    assert r2_score.__wrapped__.__code__ is code
    assert in_a_step(lambda: r2_score(preds, target), DeviceSafe(ignore="r2_score")).dtype == torch.bfloat16
    # They run in inference mode, so that an input with a gradient does not make one a loss.
    assert float(wrap(r2_score)(preds.requires_grad_(), target)) == pytest.approx(right, abs=1e-4)


def test_torchevals_functions_are_untouched_in_float32():
    scores, labels = torch.randn(64, 5), torch.randint(5, (64,))
    names = [name for name in torcheval.functional.__all__ if name.startswith("multiclass_") and "curve" not in name]

    def work():
        return [getattr(torcheval.functional, name)(scores, labels, num_classes=5) for name in names]

    assert len(names) > 8
    torch.testing.assert_close(in_a_step(work, DeviceSafe(), precision=32), work(), rtol=0, atol=0)
    assert not devicesafe.events()


def test_a_composed_metric_on_an_ignite_engine():
    from ignite.engine import Engine

    preds, target = far_from_zero()

    def run(protect):
        engine = Engine(lambda engine, batch: batch)
        protect(ignite.MeanSquaredError() ** 0.5).attach(engine, "rmse")
        return engine.run(list(zip(preds.split(512), target.split(512), strict=True))).metrics["rmse"]

    right = pytest.approx(metrics.mean_squared_error(preds.double(), target.double()) ** 0.5, rel=1e-6)
    assert run(wrap) == right
    assert run(lambda metric: metric) != right


def test_a_guest_with_a_16_bit_network_still_runs():
    criterion = torch.nn.CrossEntropyLoss(weight=torch.rand(3)).bfloat16()
    batch = torch.randn(8, 3).bfloat16(), torch.arange(8) % 3
    metric = wrap(ignite.Loss(criterion))
    metric.update(batch)
    assert metric.compute() == criterion(*batch)
    assert events("unchecked")[0].code == "metric-not-wrapped"


SCRIPT = """
import sys, torch
{prelude}
x, y = torch.tensor([300.0]).half(), torch.zeros(1).half()
from torcheval.metrics import MeanSquaredError
print(float(MeanSquaredError().update(x, y).compute()))
from torcheval.metrics.functional import mean_squared_error
print(float(mean_squared_error(x, y)))
import ignite.metrics
metric = ignite.metrics.MeanSquaredError()
metric.update((x, y))
print(metric.compute())
"""
FUNCTIONS = """
from torchmetrics.functional import mean_squared_error, pairwise_euclidean_distance as distance
with torch.inference_mode():  # anywhere else, a script may be training on the result, which then has stock's dtype
    print(float(mean_squared_error(x, y)), distance(x[None], y[None]).dtype)
print(distance(x[None], y[None]).dtype)
"""


@pytest.mark.once
def test_devicesafe_run_covers_both_libraries_and_functions(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(prelude="") + FUNCTIONS)
    done = python("-m", "devicesafe", "run", "script.py")
    assert done.stdout.split() == ["90000.0"] * 4 + ["torch.float32", "torch.float16"]
    assert "Checked: 4 metrics" in done.stderr


@pytest.mark.once
def test_neither_library_needs_torchmetrics(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(prelude="sys.modules['torchmetrics'] = None"))
    assert python("-m", "devicesafe", "run", "script.py").stdout.split() == ["90000.0"] * 3
