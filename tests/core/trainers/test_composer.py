import gc
import weakref

import pytest
import torch
from torchmetrics import MeanMetric, Metric
from torchmetrics.classification import BinaryAUROC

from tests.support.composer_models import Model, composer, data, evaluated, fitted, trainer
from tests.support.helpers import events

DeviceSafe = pytest.importorskip("devicesafe.composer").DeviceSafe


def constant():
    model = Model(MeanMetric, lambda model, batch, outputs, metric: metric.update(torch.tensor(2.5).bfloat16()))
    model.registered = model.metrics["value"]
    return model.to(torch.bfloat16)


def test_the_mean_of_600_values_after_a_cast(capsys):
    logger = composer.loggers.InMemoryLogger()
    assert evaluated(constant(), batches=data(600, 1)) == 4.0
    assert evaluated(constant(), DeviceSafe(), DeviceSafe(), batches=data(600, 1), loggers=logger) == 2.5
    assert "eval_metrics.eval.value" in {event.subject for event in events("upcast")}
    assert not [name for name in logger.most_recent_values if name.startswith("devicesafe/")]
    printed = capsys.readouterr().err
    assert printed.count("devicesafe summary of eval") == printed.count("Checked: 1 metric") == 1


def test_every_evaluator_is_covered_however_it_is_given():
    evaluators = [composer.Evaluator(label=label, dataloader=data(600, 1), metric_names=["value"]) for label in "ab"]
    run = trainer(constant(), DeviceSafe(), train_dataloader=data(), max_duration="1ep")
    run.fit(eval_dataloader=evaluators)
    assert [run.state.eval_metrics[label]["value"].compute() for label in "ab"] == [2.5, 2.5]


def test_a_healthy_run_is_bit_identical():
    assert fitted(Model(BinaryAUROC), DeviceSafe(), eval_dataloader=data()) == fitted(
        Model(BinaryAUROC), eval_dataloader=data()
    )


def test_switched_off(monkeypatch):
    monkeypatch.setenv("DEVICESAFE", "0")
    assert evaluated(constant(), DeviceSafe(), batches=data(600, 1)) == 4.0


def predicted(model, callback):
    model.forward = lambda batch: {}["mine"]
    trainer(model, callback).predict(data())


@pytest.mark.parametrize("run", [evaluated, fitted, predicted])
def test_nothing_leaks_after_an_exception(run):
    model, before = Model(BinaryAUROC, lambda *args: {}["mine"]), vars(Metric)["__init__"]
    with pytest.raises(KeyError, match="mine"):
        run(model, DeviceSafe())
    assert vars(Metric)["__init__"] is before
    assert "update_metric" not in vars(model)


def test_checkpoints_open_without_us_and_the_trainer_is_not_kept_alive(tmp_path):
    run = trainer(Model(BinaryAUROC), DeviceSafe(), train_dataloader=data(), max_duration="1ep", save_metrics=True)
    run.fit()
    run.save_checkpoint(str(tmp_path / "last.pt"))
    assert b"devicesafe." not in (tmp_path / "last.pt").read_bytes()
    gc.collect()
    reference = weakref.ref(run)
    del run
    assert reference() is None
