"""What a process has checked stays checked, for its later trainers and for new metrics of the same kind."""

import pytest
import torch
from torchmetrics import MeanSquaredError
from torchmetrics.functional import mean_squared_error

import devicesafe
from devicesafe import testing
from devicesafe._verify.checker import Checker
from devicesafe.lightning import DeviceSafe
from tests.support.helpers import aten, events, loader, scaled, trainer
from tests.support.logging_runs import Logs, scored
from tests.support.regressor import Regressor, data, fit

ON_MPS = {"accelerator": "mps"}


@pytest.fixture
def checked(monkeypatch):
    """The ops that are compared with a reference."""
    ops, check = [], Checker.check
    monkeypatch.setattr(Checker, "check", lambda self, call, *a: ops.append(call.name) or check(self, call, *a))
    return ops


def test_a_later_trainer_checks_little_and_its_record_says_why(checked, capsys):
    first, count = fit(run=ON_MPS).to_dict(), len(checked)
    second = fit(run=ON_MPS)
    assert len(checked) - count < count / 4
    assert second.ok
    assert second.to_dict()["coverage"]["distinct_checked"] >= first["coverage"]["distinct_checked"]
    assert first["stages"][0]["checked_earlier"] == 0
    assert f"{second.to_dict()['stages'][0]['checked_earlier']} were checked earlier in this" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"audit_budget": 1}, {"run": {**ON_MPS, "precision": "bf16-true"}}], ids=str)
def test_another_dtype_or_the_whole_budget_is_checked_afresh(checked, options):
    fit(run=ON_MPS)
    checked.clear()
    fit(**{"run": ON_MPS} | options)
    assert "aten::tanh" in checked


def test_another_size_is_checked_afresh(checked):
    fit(run=ON_MPS)
    checked.clear()
    fit(Regressor(extra=lambda x: x.repeat(2, 1).tanh()[: len(x)]), run=ON_MPS)
    assert "aten::tanh" in checked


def test_a_kernel_that_is_replaced_after_its_check_is_found():
    fit(run=ON_MPS)
    with testing.inject(aten.tanh, scaled(1.1)) as fault:
        reports = [fit(run=ON_MPS) for _ in range(2)]
    assert fault.calls
    assert [[finding.op for finding in each.findings if finding.is_warning] for each in reports] == [["aten::tanh"]] * 2


def test_a_fault_that_begins_at_a_magnitude_is_found_by_the_trainer_that_meets_it():
    with testing.inject(aten.tanh, lambda real, x: real(x) * torch.where(x.abs() > 15, 0.5, 1)) as fault:
        assert fit(run=ON_MPS).ok
        assert fit(Regressor(rate=1e-4, extra=lambda x: x * 30), run=ON_MPS).headline.startswith("REPAIRED")
    assert fault.calls


def test_an_audit_that_is_asked_for_checks_afresh(checked):
    fit(run=ON_MPS)
    checked.clear()
    with devicesafe.audit():
        Regressor().to("mps").net(next(iter(data()))[0].to("mps"))
    assert "aten::tanh" in checked


def new_metric_in_each_step(values):
    def step(module, preds, target):
        values.append(MeanSquaredError().to("mps")(preds, target.float()).item())

    trainer(DeviceSafe(), **ON_MPS).validate(Logs(step), loader(*scored(32 * 40)), verbose=False)


def test_a_metric_that_is_made_in_each_step_is_checked_once(checked):
    new_metric_in_each_step([])
    assert 0 < checked.count("aten::sum") < 4


def test_each_of_those_still_avoids_a_wrong_op():
    right, found = [], []
    new_metric_in_each_step(right)
    with testing.inject(aten.sum, scaled(1.1)) as fault:
        new_metric_in_each_step(found)
    assert fault.calls
    assert found == pytest.approx(right)
    assert events("fallback")


def test_logged_values_and_losses_add_no_wait_to_a_steady_step():
    def crossings(*callbacks):
        class Counts(Logs):
            def on_train_batch_start(self, batch, index):
                if index == 20:
                    self.block = testing.counting()
                    self.counts = self.block.__enter__()
                elif index == 320:
                    self.block.__exit__(None, None, None)

        def step(module, preds, target):
            module.log("class", module.mse(preds, target), on_epoch=True)
            module.log("function", mean_squared_error(preds, target, squared=False), on_epoch=True)

        module = Counts(train_step=step, mse=MeanSquaredError())
        trainer(*callbacks, **ON_MPS).fit(module, loader(torch.rand(8 * 330), torch.rand(8 * 330), batch_size=8))
        return [getattr(module.counts, name) for name in ("to_host", "to_device", "items", "implicit_syncs")]

    assert crossings(DeviceSafe(audit_budget=0)) == crossings()
