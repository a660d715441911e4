"""A run that has gone to NaN is never OK, in any precision and with any checks."""

import re

import pytest
import torch
from torch import nn

import devicesafe
from devicesafe.lightning import DeviceSafe
from tests.support.helpers import python, trainer
from tests.support.training import Training, data, fit


class Diverges(Training):
    """SGD at a rate of 10. It notes the first step whose loss is not finite."""

    first_bad_step = None

    def __init__(self):
        super().__init__(lambda: nn.Linear(16, 16), optimizer=lambda weights: torch.optim.SGD(weights, 10))

    def training_step(self, batch, index):
        loss = (self.net(batch[0]) - batch[0]).square().sum()
        if self.first_bad_step is None and not loss.isfinite():
            self.first_bad_step = index + 1
        return loss


@pytest.mark.parametrize("options", [{}, {"audit": "always"}, {"audit": "never"}, {"checks": []}], ids=str)
@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_a_run_that_diverges(options, precision):
    module, callback = Diverges(), DeviceSafe(**options)
    found = fit(module, data(200), precision, callback)
    assert module.net.weight.isnan().all()
    assert any(f"training step {module.first_bad_step} " in event.message for event in found.values())
    assert not callback.report.ok
    assert callback.report.headline.startswith("NEEDS ATTENTION.")


def test_the_op_is_named_in_float32_when_every_step_is_watched():
    (event,) = fit(module := Diverges(), data(40), "32-true", DeviceSafe(audit_budget=1)).values()
    assert event.op in ("aten::pow", "aten::sum")
    assert f"training step {module.first_bad_step} " in event.message
    assert "16" not in re.sub(r"\d{3,}|[\d.]+e\+\d+|step \d+|:\d+", "", event.message)


def test_a_gradient_that_spoils_one_weight_in_the_last_step():
    def step(module, x):
        return module.net(x).mean() + (module.net[0].bias * (module.index < 3)).square().sum().sqrt()

    found = fit(Training(step=step), data(4), "32-true")
    assert "net.0.bias are not finite after training step 4" in found["weights-not-finite"].message


def test_weights_that_are_not_finite_by_design_or_unused():
    module = Training()
    module.unused = nn.Parameter(torch.full((3,), torch.nan))
    module.transitions = nn.Parameter(torch.tensor([0.0, -torch.inf]))
    assert not fit(module, data(4), "32-true")


def test_a_test_of_weights_that_are_nan():
    module = Training()
    module.test_step = lambda *batch: None
    for weight in module.parameters():
        weight.detach().fill_(torch.nan)
    trainer(callback := DeviceSafe()).test(module, data(2), verbose=False)
    assert [finding.code for finding in callback.report.faults] == ["weights-not-finite"]


LOOP = """
import torch
def main():
    net = torch.nn.Linear(16, 16)
    optimizer = torch.optim.SGD(net.parameters(), 10)
    for step in range(1, 60):
        x = torch.randn(8, 16)
        optimizer.zero_grad()
        (net(x) - x).square().sum().backward()
        optimizer.step()
        if not net.bias.max().isfinite():
            return step
print(main())
"""


@pytest.mark.once
def test_a_loop_of_the_scripts_own():
    done = python("-m", "devicesafe", "run", "-c", LOOP)
    assert (
        f"NEEDS ATTENTION. Weights have become NaN or infinite in the optimizer's step {int(done.stdout)},"
        in done.stderr
    )


def test_a_guard_that_audits():
    with devicesafe.guard(audit="always") as report:
        exec(LOOP, {})
    assert [finding.code for finding in report.faults] == ["weights-not-finite"]
