"""The core stands alone, and each check can be chosen, left out, deleted or added by itself."""

import argparse
import contextlib
import inspect
import json
import pickle
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torchmetrics import MeanMetric, SumMetric
from torchmetrics.functional import mean_squared_error

import devicesafe
from devicesafe import Config, DeviceSafeError
from devicesafe._core import patches
from devicesafe._core.check_table import CHECKS
from devicesafe._core.compat import modes
from devicesafe._core.dispatch.mode import OpHandler
from devicesafe.lightning import DeviceSafe
from tests.support import toy_check
from tests.support.helpers import ROOT, WARNINGS, Scorer, events, loader, logged, python, rule_file, trainer
from tests.support.leaks import declared_targets, is_ours


class Regression(pl.LightningModule):
    """Its fourth batch is far off. It notes what it finds in the process during each step."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.mean, self.patches, self.modes = torch.nn.Linear(2, 1), MeanMetric(), set(), 0

    def training_step(self, batch, index):
        self.patches |= set(patches.active())
        self.targets = {target for target, value in declared_targets().items() if is_ours(value)}
        self.modes = max(self.modes, len(modes.dispatch_modes()))
        loss = (self.net(batch[0]) - (100 if index == 3 else 1)).square().mean()
        self.mean.update(loss.detach())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)


def fitted(*callbacks, **options):
    module = Regression()
    trainer(*callbacks, **options).fit(module, loader(torch.ones(8, 2), batch_size=1))
    return module


def assert_same_weights(ours, stock):
    torch.testing.assert_close(ours.net.state_dict(), stock.net.state_dict(), rtol=0, atol=0)


# ---- the option


def from_flags(*words):
    return Config.from_args(Config.add_arguments(argparse.ArgumentParser()).parse_args(words))


@pytest.mark.once
@pytest.mark.parametrize(
    ("text", "chosen"),
    [
        ("none", ()),
        (" None ", ()),
        ("all", tuple(CHECKS)),
        ("precision,ops", ("ops", "precision")),
        ("Ops precision ops", ("ops", "precision")),
    ],
)
def test_each_source_gives_the_same_checks(text, chosen, monkeypatch, tmp_path):
    assert Config().checks == tuple(CHECKS)
    assert Config(checks=text).checks == chosen
    assert Config(checks=list(chosen)).checks == chosen
    assert from_flags("--devicesafe-checks", text).checks == chosen
    for value in (text, list(chosen)):
        (tmp_path / "pyproject.toml").write_text(f"[tool.devicesafe]\nchecks = {json.dumps(value)}\n")
        assert Config().checks == chosen
    (tmp_path / "pyproject.toml").unlink()
    monkeypatch.setenv("DEVICESAFE_CHECKS", text)
    assert Config().checks == chosen


@pytest.mark.once
@pytest.mark.parametrize("value", ["opz", ["ops", "logs"], "none,ops", ""])
def test_an_unknown_name_gets_the_list_of_good_ones(value):
    with pytest.raises(DeviceSafeError, match="Choose from: ops, compiled, precision, functions, ranks"):
        DeviceSafe(checks=value)


@pytest.mark.once
def test_a_config_that_an_earlier_release_pickled_has_every_check():
    assert pickle.loads((ROOT / "tests/data/release-0.1.0/config.pickle").read_bytes()).checks == tuple(CHECKS)


# ---- the core alone


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_with_no_checks_nothing_of_torch_is_patched(precision):
    callback = DeviceSafe(checks=[], audit="always")
    ours, with_all = fitted(callback, precision=precision), fitted(DeviceSafe(audit="always"), precision=precision)
    assert_same_weights(ours, fitted(precision=precision))
    assert (ours.modes, with_all.modes) == (0, 1)
    assert all(name.startswith(("Metric", "lightning.", "<")) for name in ours.patches), ours.patches
    assert not any(target.startswith(("torch:", "torch.")) for target in ours.targets)
    assert "functions of torchmetrics" in with_all.patches
    assert callback.report.status == "ok"
    assert "These checks were off: ops, compiled, precision, functions, ranks, logged." in callback.report.unchecked


def test_with_no_checks_a_metric_is_still_exact():
    data, options = loader(torch.ones(300), batch_size=1), {"precision": "bf16-true"}
    assert logged(Scorer(SumMetric), data, **options) == 256
    assert logged(Scorer(SumMetric), data, DeviceSafe(checks=[]), **options) == 300


LOADED = """
import sys, torch, devicesafe
from devicesafe._core.dispatch.mode import OpHandler
from devicesafe.lightning import DeviceSafe
from tests.support.helpers import Scorer, loader, logged
from torchmetrics import MeanMetric

def loaded():
    names = [name.split(".") for name in sys.modules if name.startswith(("devicesafe._checks.", "devicesafe._verify"))]
    return sorted(set(name[2] if name[1] == "_checks" else name[1] for name in names))

for checks in {steps}:
    devicesafe.wrap(MeanMetric(), checks=checks)(torch.ones(2))
    callback = DeviceSafe(checks=checks, audit="always")
    assert logged(Scorer(MeanMetric), loader(torch.ones(2)), callback, stage="fit") == 1
    print(*loaded(), sep=",")
print([event.code for event in devicesafe.events()])
"""


@pytest.mark.once
def test_a_check_is_loaded_only_if_it_is_chosen():
    script = LOADED.format(steps=[[], ["ranks"], ["functions"], ["precision"], ["ops"]])
    lines = python("-c", script, env={"PYTHONPATH": str(ROOT)}).stdout.splitlines()
    assert lines[:3] == ["", "ranks", "functions,ranks"]
    assert lines[3:] == ["functions,precision,ranks", "_verify,functions,ops,precision,ranks", "[]"]


@pytest.mark.once
def test_devicesafe_run_with_no_checks(tmp_path):
    (tmp_path / "script.py").write_text("""
import sys, torch, torchmetrics
from devicesafe._core import patches
total = torchmetrics.SumMetric().to(torch.bfloat16)
for _ in range(300):
    total.update(torch.ones(1).bfloat16())
print(float(total.compute()), [name for name in sys.modules if "devicesafe._checks" in name], patches.active())
""")
    done = python("-m", "devicesafe", "run", "--checks", "none", "--audit", "always", "script.py")
    assert (
        done.stdout == "300.0 [] ['Metric.__init__', 'Metric.__setstate__', 'MetricCollection._equal_metric_states']\n"
    )
    assert "These checks were off" in done.stderr


def test_an_audit_without_its_check_is_no_all_clear():
    with devicesafe.audit(checks=["compiled"]) as report:
        torch.randn(8).exp()
    assert not report.ok
    assert "leaves out ops" in str(report)


@pytest.mark.parametrize("option", ["catalog", "audit"])
def test_a_guard_with_no_checks_says_that_it_repairs_nothing(tmp_path, option):
    given = {"catalog": rule_file(tmp_path, 'device = "cpu"\nops = ["tanh"]'), "audit": "always"}
    guard = devicesafe.guard(checks=[], **{option: given[option]})
    with pytest.warns(devicesafe.DeviceSafeWarning, match="checks and repairs no op"), guard:
        torch.ones(2).tanh()
    assert not devicesafe.events()


def test_compiled_code_is_not_passed_off_as_checked_without_its_check():
    torch._dynamo.reset()
    with devicesafe.audit(checks=["ops"]) as report:
        torch.compile(torch.sin, backend="eager")(torch.randn(8).exp())
    assert report.status == "partial"
    assert "the check of compiled code is off" in report.caveats[0]


# ---- one check at a time


@pytest.mark.once
def test_a_checks_folder_can_be_deleted(tmp_path):
    """`ops` is the one that others could most easily come to need. The import contracts cover every pair."""
    package = shutil.copytree(Path(devicesafe.__file__).parent, tmp_path / "copy" / "devicesafe")
    shutil.rmtree(package / "_checks" / "ops")
    table = package / "_core" / "check_table.py"
    table.write_text(table.read_text().replace('    "ops": "devicesafe._checks.ops",\n', ""))
    done = python("-c", LOADED.format(steps=[None]), env={"PYTHONPATH": f"{package.parent}:{ROOT}"})
    assert done.stdout.splitlines() == ["_verify,compiled,functions,logged,precision,ranks", "[]"]


@pytest.mark.parametrize("left_out", ["ops", "precision", "functions"])
def test_the_other_checks_work_without_it(left_out):
    class Rounding(Regression):
        def training_step(self, batch, index):
            self.error = mean_squared_error(*torch.tensor([[3], [35]], dtype=torch.uint8))
            return super().training_step(batch, index)

    callback, module = DeviceSafe(checks=set(CHECKS) - {left_out}, audit="always"), Rounding()
    trainer(callback, precision="bf16-true").fit(module, loader(torch.ones(8, 2), batch_size=1))
    assert (callback.report.checked > 0) == (left_out != "ops")
    assert ("updates-lost" in [event.code for event in events("precision")]) == (left_out != "precision")
    assert (module.error == 32**2) == (left_out != "functions")


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(CHECKS, "toy", "tests.support.toy_check")


def test_a_new_check_needs_one_file_and_one_line_of_the_table(toy, capsys):
    callback = DeviceSafe(checks=["ops", "toy"], audit="always")
    ours = fitted(callback)
    assert "loss: It has doubled. [loss-jumped]" in capsys.readouterr().err
    assert_same_weights(ours, fitted())
    assert ours.modes == 1
    assert [finding.code for finding in callback.report.faults] == ["loss-jumped"]
    assert "The toy check saw only 8 matmuls." in callback.report.unchecked  # two in each of steps 1, 2, 4 and 8
    devicesafe.wrap(SumMetric(), checks=["toy"]).update(torch.ones(0))
    assert devicesafe.events()[-1].code == "empty-batch"


@contextlib.contextmanager
def failing_block(at_exit):
    if at_exit:
        yield
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("owner", "hook", "planted"),
    [
        *(
            (toy_check.LossJumps, hook, None)
            for hook in ("__init__", "on_step_start", "on_loss", "on_step_end", "finish")
        ),
        *((toy_check.LossJumps, hook, None) for hook in ("on_trainer_hook", "watch_module_hook", "on_batch_cast")),
        *((toy_check.Matmuls, hook, None) for hook in ("wants", "before_op", "after_op", "on_exit")),
        *((toy_check.EmptyBatches, hook, None) for hook in ("__init__", "around_call", "after_call")),
        (toy_check.EmptyBatches, "around_call", lambda *args: failing_block(at_exit=False)),
        (toy_check.EmptyBatches, "around_call", lambda *args: failing_block(at_exit=True)),
    ],
)
def test_a_check_that_breaks_is_switched_off_alone(toy, monkeypatch, swallowed, owner, hook, planted):
    monkeypatch.setattr(owner, hook, planted or (lambda *args: 1 / 0))
    callback = DeviceSafe(checks=["ops", "toy"], audit="always")
    ours, stock = fitted(callback), fitted()
    assert_same_weights(ours, stock)
    assert ours.mean.compute() == stock.mean.compute()
    assert [type(error) for error in swallowed] == [ZeroDivisionError]
    swallowed.clear()
    (event,) = [event for event in events("unchecked") if event.code == "check-broke"]
    assert "'toy' broke" in event.message
    assert callback.report.checked > 0
    assert callback.report.status != "ok"


def test_a_metrics_own_error_passes_through_a_checks_block(toy, monkeypatch):
    monkeypatch.setattr(toy_check.EmptyBatches, "around_call", lambda *args: contextlib.suppress(RuntimeError))
    with pytest.raises(RuntimeError, match="nan"):
        devicesafe.wrap(SumMetric(nan_strategy="error"), checks=["toy"]).update(torch.tensor([torch.nan]))
    assert not events("unchecked", *WARNINGS)


def test_a_patch_keeps_the_signature_of_what_it_wraps():
    def signatures():
        found = {
            target: value
            for target, value in declared_targets().items()
            if inspect.isfunction(value) and inspect.isfunction(inspect.unwrap(value))
        }
        return {target: inspect.signature(value) for target, value in found.items()}

    class Looking(Regression):
        def training_step(self, batch, index):
            self.signatures = getattr(self, "signatures", None) or signatures()
            return super().training_step(batch, index)

    module = Looking()
    trainer(DeviceSafe()).fit(module, loader(torch.ones(1, 2)))
    assert len(module.targets) > 5
    assert module.signatures == {target: stock for target, stock in signatures().items() if target in module.signatures}
    assert len(module.signatures) > 5


class Second(OpHandler):
    def handle(self, call):
        return call.run()


@pytest.mark.parametrize(
    ("planted", "words"),
    [
        (lambda self, step: Second(), "'ops' runs these ops already"),
        (lambda self, step: self.context.record(devicesafe.Event("warning", "", None, None, "", "")), "one of fault, "),
    ],
)
def test_a_check_that_misuses_a_hook_is_told_so(toy, monkeypatch, swallowed, planted, words):
    monkeypatch.setattr(toy_check.LossJumps, "on_step_start", planted)
    callback = DeviceSafe(checks=["ops", "toy"], audit="always")
    fitted(callback)
    assert len(swallowed) == 1
    swallowed.clear()
    assert words in callback.report.caveats[0]
    assert callback.report.checked > 0


def test_a_stage_lists_only_the_metrics_that_it_has_used():
    module, callback = Scorer(MeanMetric), DeviceSafe()
    for stage, name in (("fit", "fitted"), ("test", "tested")):
        logged(module, loader(torch.ones(2)), callback, stage=stage)
        assert callback.report.details["stages"][-1]["metrics"] == [name]
