import pytest
import torch

from devicesafe import wrap
from tests import sweep
from tests.helpers import events

CASES = sweep.cases()


def on_mps(tree):
    return sweep.converted(tree, lambda tensor: tensor.to("mps"))


@pytest.mark.parametrize("name", CASES)
def test_each_metric_gives_the_cpus_value_and_leaves_the_device_only_if_it_must(name):
    _, make, kind = CASES[name]
    data = [sweep.batch(kind, seed) for seed in range(3)]
    metric, stock = wrap(make()).to("mps"), make()
    assert sweep.error(sweep.flat(metric(*on_mps(data[0]))), sweep.flat(stock(*data[0]))) < 1e-5
    with torch.inference_mode():
        assert sweep.error(sweep.feed(metric, on_mps(data[1:])), sweep.feed(stock, data[1:])) < 1e-5
    assert not events("fault", "precision")
    if any(event.rule != "tm-bincount-dense-fallback" for event in events("fallback")):
        with pytest.raises((TypeError, RuntimeError)):
            sweep.feed(make().to("mps"), on_mps(data))
