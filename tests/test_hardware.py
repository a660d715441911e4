"""Tests for a real CUDA or mps device."""

import pytest
import torch
from torchmetrics.classification import BinaryF1Score
from torchmetrics.image import VisualInformationFidelity

from devicesafe import wrap
from devicesafe.lightning import DeviceSafe
from tests import sweep
from tests.helpers import WARNINGS, events, scores_and_labels
from tests.test_lightning import trained

pytestmark = pytest.mark.hardware
CASES = sweep.cases()


@pytest.mark.parametrize("name", CASES)
def test_each_metric_matches_float64_and_raises_no_false_alarm(accelerator, name):
    _, make, kind = CASES[name]
    data = [sweep.cast(sweep.batch(kind, seed), torch.bfloat16) for seed in range(3)]
    metric = wrap(make()).to(accelerator, torch.bfloat16)
    value = sweep.feed(metric, sweep.converted(data, lambda tensor: tensor.to(accelerator)))
    assert sweep.error(value, sweep.in_float64(make, data)) < 1e-4
    assert not [event for event in events("fallback") if "disagrees" in event.message]


def test_inputs_meet_the_states(accelerator):
    scores, labels = scores_and_labels()
    found = wrap(BinaryF1Score()).to(accelerator)(scores, labels.to(accelerator))
    assert found.item() == pytest.approx(BinaryF1Score()(scores, labels).item())


def test_tf32_is_held_off(accelerator):
    first = 0.9 + 0.005 * torch.randn(8, 1, 256, 256)
    images = first, first + 0.005 * torch.randn_like(first)
    right = VisualInformationFidelity()(*(image.double() for image in images)).item()
    allowed = torch.backends.cudnn.allow_tf32
    found = wrap(VisualInformationFidelity()).to(accelerator)(*(image.to(accelerator) for image in images))
    assert found.item() == pytest.approx(right, rel=0.02)
    assert torch.backends.cudnn.allow_tf32 == allowed


def test_a_healthy_run_is_bit_identical(accelerator):
    options = {"accelerator": accelerator.type, "devices": 1}
    assert trained(DeviceSafe(), **options) == trained(**options)
    assert not events(*WARNINGS)
