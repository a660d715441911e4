"""Metrics that are wrong in any precision: integers that wrap around, unlike metrics in one group, stalled sums."""

import pytest
import torch
from sklearn import metrics
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric, MetricCollection, R2Score, classification
from torchmetrics.functional import mean_squared_error, pairwise_manhattan_distance
from torchmetrics.image import TotalVariation

import devicesafe
from devicesafe import wrap
from devicesafe.lightning import DeviceSafe
from tests.support.helpers import events, scores_and_labels
from tests.support.metric_steps import in_a_step


def codes():
    return [event.code for event in events("precision")]


@pytest.mark.parametrize(
    ("dtype", "high"), [(torch.uint8, 256), (torch.int8, 128), (torch.int16, 30_000), (torch.int32, 10**6)]
)
def test_small_integers_do_not_wrap_around(dtype, high):
    a, b = torch.randint(high, (2, 3000), dtype=dtype)
    right = pytest.approx(metrics.mean_squared_error(a.double(), b.double()), rel=1e-6)
    assert float(MeanSquaredError()(a, b)) != right
    assert float(wrap(MeanSquaredError())(a, b)) == right == float(wrap(mean_squared_error)(a, b))
    assert float(wrap(R2Score())(a, b)) == pytest.approx(metrics.r2_score(b.double(), a.double()), rel=1e-4)
    assert "integers-widened" in {event.code for event in devicesafe.events()}
    assert not codes()


def test_uint8_images():
    a, b = torch.randint(256, (2, 1, 3, 16, 16), dtype=torch.uint8)
    for make, inputs in (
        (MeanAbsoluteError, (a, b)),
        (TotalVariation, (a,)),
        (lambda: pairwise_manhattan_distance, (a[0, 0],)),
    ):
        right = make()(*(each.double() for each in inputs)).double()
        assert torch.allclose(wrap(make())(*inputs).double(), right)
        assert not torch.allclose(make()(*inputs).double(), right)


class Total(Metric):
    """Adds `work(*inputs)` to its state, or lets `work` do that."""

    full_state_update = False

    def __init__(self, work, default=0.0, in_place=False):
        super().__init__()
        self.work, self.in_place = work, in_place
        self.add_state("total", torch.as_tensor(default), "sum")

    def update(self, *inputs):
        if self.in_place:
            self.work(self.total, *inputs)
        else:
            self.total = self.total + self.work(*inputs)

    def compute(self):
        return self.total


def test_a_users_own_arithmetic_that_wraps_is_told_with_its_line():
    a, b = torch.randint(256, (2, 3000), dtype=torch.uint8)
    quiet = wrap(Total(lambda a, b: ((a > 9).byte() * (1 - (b > 9).byte())).sum()))
    assert quiet(a, b) == ((a > 9) & (b <= 9)).sum()
    assert not codes()
    assert wrap(Total(lambda a, b: (a - b).abs().sum()))(a, b) != (a.long() - b.long()).abs().sum()
    assert codes() == ["integers-wrapped"]
    assert f"sub() at {__file__}" in events("precision")[0].message


def test_a_state_of_int32_that_wraps_is_told():
    for updates, told in ((20, []), (30, ["integers-wrapped"])):
        metric = wrap(Total(torch.Tensor.add_, torch.tensor(0, dtype=torch.int32), in_place=True))
        for _ in range(updates):
            metric.update(10**8)
        assert (int(metric.compute()) != updates * 10**8) == bool(told)
        assert codes() == told


COUNTERS = {
    "index_put_": lambda total, cells: total.index_put_((cells,), torch.ones(len(cells)), accumulate=True),
    "index_add_": lambda total, cells: total.view(-1).index_add_(0, cells, torch.ones(len(cells))),
    "scatter_add_": lambda total, cells: total.scatter_add_(0, cells, torch.ones(len(cells))),
}


@pytest.mark.once
@pytest.mark.parametrize("count", COUNTERS.values(), ids=COUNTERS)
def test_counting_points_one_at_a_time_stalls_and_is_told(count):
    metric, cells = wrap(Total(count, [0.0, 0.0], in_place=True)), (torch.arange(10**6) % 10 == 0).long()
    for updates, is_right in ((18, True), (2, False)):
        for _ in range(updates):
            metric.update(cells)
        assert (metric.compute()[0] == 900_000 * metric.update_count) == is_right
        assert codes() == ([] if is_right else ["sum-stalled"])
    assert "state total has reached 16,777,216" in events("precision")[0].message


@pytest.mark.parametrize("call", ["update", "forward"])
def test_any_sum_that_has_stopped_growing_is_told(call):
    for metric, state, inputs in ((Total(torch.sum), "total", 1), (MeanSquaredError(), "sum_squared_error", 2)):
        devicesafe.events(clear=True)
        getattr(wrap(metric), state).fill_(2**25)
        for _ in range(500):
            getattr(metric, call)(*torch.tensor([[1.0], [0.0]])[:inputs])
        metric.compute()
        assert getattr(metric, state) == 2**25
        assert codes() == ["sum-stalled"]


def test_a_large_sum_that_still_grows_is_not():
    pixels = wrap(Total(lambda image: image.numel()))
    for _ in range(64):
        pixels.update(torch.empty(512, 512))
    assert pixels.compute() == 2**24
    assert not devicesafe.events()


def recalls(**options):
    return MetricCollection({f"at {t}": classification.BinaryRecall(t / 10) for t in (5, 9)}, **options)


def feed(collection):
    scores, labels = scores_and_labels(1000)
    collection.update(torch.full((4,), 0.1), torch.zeros(4).long())
    collection.update(scores, labels)
    return float(collection.compute()["at 9"]) == pytest.approx(metrics.recall_score(labels, scores > 0.9))


def test_unlike_metrics_stay_out_of_one_compute_group():
    assert not feed(recalls())
    assert feed(wrap(recalls()))
    assert in_a_step(lambda: feed(recalls()), DeviceSafe(), precision="32-true")
    assert all("differ in threshold" in event.message for event in devicesafe.events())
    assert devicesafe.events()


def test_a_group_that_was_formed_earlier_or_named_is_told():
    early = recalls()
    assert not feed(early)
    wrap(early).reset()
    assert feed(early)
    assert codes() == ["group-unlike"]
    devicesafe.events(clear=True)
    assert not feed(wrap(recalls(compute_groups=[["at 5", "at 9"]])))
    assert codes() == ["group-unlike"]


def test_like_metrics_still_share_their_states():
    def groups(protect):
        names = ("Accuracy", "Precision", "F1Score", "ConfusionMatrix", "CohenKappa", "AUROC", "AveragePrecision")
        members = {name: getattr(classification, f"Multiclass{name}")(3) for name in names}
        collection = protect(
            MetricCollection({**members, "Recall": classification.MulticlassRecall(3, average="weighted")})
        )
        collection.update(torch.randn(50, 3), torch.arange(50) % 3)
        return collection.compute_groups

    assert groups(wrap) == groups(lambda each: each)
    assert len(groups(wrap)) == 3
    assert not devicesafe.events()


COUNTERS = {
    "scatter_add": lambda index: torch.zeros(2).scatter_add_(0, index, torch.ones(len(index))),
    "histc": lambda index: torch.histc(index.float(), 2, 0, 1),
    "bincount with weights": lambda index: torch.bincount(index, torch.ones(len(index)), 2),
    "bincount": lambda index: torch.bincount(index, minlength=2),
}


@pytest.mark.parametrize("name", COUNTERS)
def test_a_count_that_stalls_within_one_update(name):
    class Histogram(Metric):
        def __init__(self):
            super().__init__()
            self.add_state("counts", torch.zeros(2), "sum")

        def update(self, index):
            self.counts += COUNTERS[name](index)

        def compute(self):
            return self.counts

    metric, size = devicesafe.wrap(Histogram()), 2**24 + 2**20
    for _ in range(4):  # so that the large one is not among those that are watched anyway
        metric.update(torch.ones(2, dtype=torch.int64))
    metric.update(torch.zeros(size, dtype=torch.int64))
    is_wrong = metric.compute()[0] != size
    assert is_wrong == (name != "bincount") or torch.get_num_threads() > 1  # threads count their parts apart
    assert [event.code for event in devicesafe.events()] == ["sum-stalled"] * bool(is_wrong)
