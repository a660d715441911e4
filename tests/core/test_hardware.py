"""Tests for a real CUDA or mps device."""

import re

import pytest
import torch
from torchmetrics.classification import BinaryF1Score
from torchmetrics.image import VisualInformationFidelity

import devicesafe
from devicesafe import wrap
from devicesafe._core.rules import loader
from devicesafe.lightning import DeviceSafe
from tests.support import metric_table
from tests.support.helpers import WARNINGS, events, scores_and_labels
from tests.support.lightning_runs import trained

pytestmark = pytest.mark.hardware
CASES = metric_table.cases()


@pytest.mark.parametrize("name", CASES)
def test_each_metric_matches_float64_and_raises_no_false_alarm(accelerator, name):
    _, make, kind = CASES[name]
    data = [metric_table.cast(metric_table.batch(kind, seed), torch.bfloat16) for seed in range(3)]
    metric = wrap(make()).to(accelerator, torch.bfloat16)
    value = metric_table.feed(metric, metric_table.converted(data, lambda tensor: tensor.to(accelerator)))
    assert metric_table.error(value, metric_table.in_float64(make, data)) < 1e-4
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
    assert trained(DeviceSafe(), device=accelerator) == trained(device=accelerator)
    assert not events(*WARNINGS)


def test_probes_fire_for_the_faults_measured_on_this_kind_of_gpu_and_for_no_others(accelerator):
    report = devicesafe.doctor(accelerator, slow=True)
    print(report)
    results = report.details["probes"]
    assert "clean" in results.values()
    assert not {"crashed", "hung"} & set(results.values())
    if re.search("H[12]00", report.subject) and torch.__version__.startswith("2.11"):
        rules = [rule for rule in loader.builtin_rules() if rule.probe in results and not rule.intermittent]
        measured = {rule.id for rule in rules if "H200" in rule.reported + rule.trigger + rule.affects}
        assert {
            rule.id for rule in rules if results[rule.probe] == "fired" and not rule.id.startswith("tm-")
        } == measured


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["MLP", "ResNet", "ViT", "BERT", "GPT-2", "T5", "Whisper", "LSTM", "GRU"])
def test_an_audit_of_a_real_architecture_finds_nothing_that_no_rule_lists(accelerator, name, autocast):
    from tests.support import architectures as models

    with devicesafe.audit() as report:
        models.train(*models.build(name, str(accelerator)), autocast)
    assert report.checked, str(report)
    assert all(finding.rule for finding in report.faults), str(report)
