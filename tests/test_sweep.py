import lightning.pytorch as pl
import pytest
import torch

from devicesafe import wrap
from devicesafe.lightning import DeviceSafe
from tests import sweep
from tests.helpers import WARNINGS, events, trainer

CASES = sweep.cases()
STEPS = 4


def batches(name, *dtypes):
    return [sweep.cast(sweep.batch(CASES[name][2], seed), *dtypes) for seed in range(STEPS)]


class Everything(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.metrics = torch.nn.ModuleDict({name: make() for name, (_, make, _) in CASES.items()})
        self.values = {}

    def validation_step(self, batch, index):
        for name, metric in self.metrics.items():
            try:
                metric.update(*batch[name])
                if index == STEPS - 1:
                    self.values[name] = sweep.flat(metric.compute())
            except Exception as error:
                self.values[name] = error


def under_bf16_true(*callbacks):
    module, data = Everything(), {name: batches(name, torch.bfloat16) for name in CASES}  # as a model gives them
    steps = torch.utils.data.DataLoader(
        [{name: data[name][i] for name in CASES} for i in range(STEPS)], None, collate_fn=dict
    )
    trainer(*callbacks, precision="bf16-true").validate(module, steps, verbose=False)
    return module.values


@pytest.fixture(scope="module")
def guarded_values():
    return under_bf16_true(DeviceSafe())


def test_the_sweep_is_wide():
    assert len(CASES) >= 150
    assert {
        "audio",
        "classification",
        "clustering",
        "detection",
        "image",
        "nominal",
        "regression",
        "retrieval",
        "text",
    } < {domain for domain, _, _ in CASES.values()}


@pytest.mark.parametrize("name", CASES)
def test_bf16_true_matches_float64(name, guarded_values):
    assert isinstance(guarded_values[name], torch.Tensor), guarded_values[name]
    assert sweep.error(guarded_values[name], sweep.in_float64(CASES[name][1], batches(name, torch.bfloat16))) < 1e-4


def test_stock_is_often_wrong_under_bf16_true():
    wrong = [
        name
        for name, value in under_bf16_true().items()
        if isinstance(value, Exception)
        or sweep.error(value, sweep.in_float64(CASES[name][1], batches(name, torch.bfloat16))) > 1e-4
    ]
    assert len(wrong) > len(CASES) / 4


@pytest.mark.parametrize("name", CASES)
def test_fp16_inputs_inside_autocast_match_float64(name):
    make, data = CASES[name][1], batches(name, torch.float16)
    metric = wrap(make())
    with torch.autocast("cpu", torch.bfloat16 if torch.__version__ < "2.3" else torch.float16):
        value = sweep.feed(metric, data)
    assert sweep.error(value, sweep.in_float64(make, data)) < 1e-4


@pytest.mark.parametrize("name", CASES)
def test_fp32_is_bit_identical_to_stock(name):
    stock, wrapped = CASES[name][1](), wrap(CASES[name][1]())
    data = batches(name)
    for each in data[:2]:
        torch.testing.assert_close(wrapped(*each), stock(*each), rtol=0, atol=0, equal_nan=True)
    for each in data[2:]:
        wrapped.update(*each), stock.update(*each)
    torch.testing.assert_close(wrapped.compute(), stock.compute(), rtol=0, atol=0, equal_nan=True)
    assert not events(*WARNINGS, "upcast", "move")


@pytest.mark.parametrize("name", CASES)
def test_metric_dtype_float64(name):
    make, data = CASES[name][1], batches(name)
    assert sweep.error(sweep.feed(wrap(make(), metric_dtype="float64"), data), sweep.in_float64(make, data)) < 1e-6
