"""What `self.log` is given is told if it is not what its name says, and left in peace if it is."""

import gc
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics as tm
from sklearn import metrics as sk
from torch.nn import functional as F
from torchmetrics import classification as tc
from torchmetrics.functional import classification as fc

import devicesafe
from devicesafe._checks.logged import batch_values
from devicesafe.lightning import DeviceSafe
from tests.support.helpers import loader, trainer
from tests.support.logging_runs import Logs, figures, fit, scored, validate, warnings

MEAN, MIXED = r", #, is the mean of # .* it is #\.", r"It is #, where this pass alone gives #\."


def near(value):
    return pytest.approx(float(value), rel=1e-3)


def f1_of(data):
    return sk.f1_score(data[1], data[0] > 0.5)


# ---- a mean of batches' values ---------------------------------------------------------------------------------------


def test_auroc_on_data_that_is_sorted_by_class():
    data = scored(250, skill=0.45, is_sorted=True)
    logged = validate(Logs(lambda m, p, y: m.log("auroc", m.auroc(p, y)), auroc=tc.BinaryAUROC()), data)
    event = warnings()["mean-of-batches"]
    assert figures(MEAN, event) == [near(logged["auroc"]), 8, near(sk.roc_auc_score(data[1], data[0]))]
    assert logged["auroc"] < 0.2
    assert event.subject == "self.log('auroc')"
    assert "test_lightning.py:" in event.message


def keep_and_average(m, p, y):
    m.kept.append(m.f1(p, y))


def with_reset(m, p, y):
    m.log("f1", m.f1(p, y))
    m.f1.reset()


F1_MISTAKES = {
    "class": {"step": lambda m, p, y: m.log("f1", m.f1(p, y))},
    "item": {"step": lambda m, p, y: m.log("f1", m.f1(p, y).item())},
    "collection": {"step": lambda m, p, y: m.log_dict(m.both(p, y))},
    "function": {"step": lambda m, p, y: m.log("f1", fc.binary_f1_score(p, y))},
    "function with keywords": {"step": lambda m, p, y: m.log("f1", fc.binary_f1_score(target=y, preds=p))},
    "made in each step": {"step": lambda m, p, y: m.log("f1", tc.BinaryF1Score()(p, y))},
    "reset in each step": {"step": with_reset},
    "reset at the end": {"step": lambda m, p, y: m.log("f1", m.f1(p, y)), "end": lambda m: m.f1.reset()},
    "by hand": {"step": keep_and_average, "end": lambda m: m.log("f1", torch.stack(m.kept).mean())},
    "MeanMetric": {"step": lambda m, p, y: (m.mean.update(fc.binary_f1_score(p, y)), m.log("f1", m.mean))},
    "one class of several": {"step": lambda m, p, y: m.log("f1", m.each((p > 0.5).long(), y)[1])},
}


def with_f1s(**hooks):
    both = tm.MetricCollection({"accuracy": tc.BinaryAccuracy(), "f1": tc.BinaryF1Score()})
    each = tc.MulticlassF1Score(2, average=None)
    return Logs(**hooks, f1=tc.BinaryF1Score(), both=both, mean=tm.MeanMetric(), each=each)


@pytest.mark.parametrize("hooks", F1_MISTAKES.values(), ids=F1_MISTAKES)
def test_f1_in_small_batches_with_few_positives(hooks):
    data = scored(400, positives=0.12, skill=1.6)
    logged = validate(with_f1s(**hooks), data, batch_size=8)
    assert figures(MEAN, warnings()["mean-of-batches"]) == [near(logged["f1"]), 50, near(f1_of(data))]
    assert [event.subject for event in devicesafe.events() if event.is_warning] == ["self.log('f1')"]


def test_a_percentage():
    data = scored(400, positives=0.12, skill=1.6)
    validate(with_f1s(step=lambda m, p, y: m.log("f1", 100 * m.f1(p, y))), data, batch_size=8)
    assert figures(MEAN, warnings()["mean-of-batches"])[2] == near(100 * f1_of(data))


@pytest.mark.parametrize("make", [tc.BinaryF1Score, tc.BinaryAUROC, tm.PearsonCorrCoef])
def test_the_true_value_leaves_out_what_the_metric_has_had_before(make):
    scores, labels = scored(400, positives=0.12, skill=1.6, is_sorted=make is tc.BinaryAUROC)
    labels = labels + scores**8 if make is tm.PearsonCorrCoef else labels
    metric = make()
    metric.update(1 - scores, labels)
    validate(Logs(lambda m, p, y: m.log("score", m.score(p, y)), score=metric), (scores, labels), batch_size=8)
    true = {
        tc.BinaryF1Score: lambda: f1_of((scores, labels)),
        tc.BinaryAUROC: lambda: sk.roc_auc_score(labels, scores),
        tm.PearsonCorrCoef: lambda: torch.corrcoef(torch.stack([scores, labels]).double())[0, 1],
    }
    assert figures(MEAN, warnings()["mean-of-batches"])[2] == near(true[make]())


def test_an_epochs_mean_in_training():
    data = scored(400, positives=0.12, skill=1.6)
    module = with_f1s(train_step=lambda m, p, y: m.log("f1", m.f1(p, y), on_step=True, on_epoch=True))
    logged, _ = fit(module, data, scored(), batch_size=8)
    assert figures(MEAN, warnings()["mean-of-batches"]) == [near(logged["f1_epoch"]), 50, near(f1_of(data))]


def test_a_mean_of_running_values():
    data = scored(250, positives=0.3, is_sorted=True)
    validate(with_f1s(step=lambda m, p, y: (m.f1.update(p, y), m.log("f1", m.f1.compute()))), data)
    assert figures(r"running values .* it is #\.", warnings()["mean-of-batches"]) == [near(f1_of(data))]


def test_a_long_pass_is_judged_on_a_sample_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(batch_values, "ROOM_FOR_EACH", 6000)
    counts = []

    def step(m, p, y):
        m.log("f1", fc.binary_f1_score(p, y))
        m.kept.append(None)
        if len(m.kept) in (256, 1280):
            counts.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))

    validate(Logs(step), scored(8 * 1280, positives=0.12, skill=1.6), batch_size=8)
    _, mean, true = figures(r"A sample of # has a mean of #, and gives #", warnings()["mean-of-batches"])
    assert true - mean > 0.1
    assert counts[1] < counts[0] + 100


def test_batches_that_cannot_be_joined_are_said_to_be_unchecked():
    def step(m, p, y):
        m.kept.append(None)
        width = 2 ** (len(m.kept) % 3)
        m.log("f1", fc.binary_f1_score(p.view(-1, width), y.view(-1, width)))

    validate(Logs(step), scored())
    assert [event.code for event in devicesafe.events()] == ["mean-not-checked"]


# ---- passes that are mixed -------------------------------------------------------------------------------------------


def test_one_metric_for_training_and_validation():
    def step(m, p, y):
        m.acc.update(p, y)
        m.log("acc", m.acc)

    data = scored(64, skill=0.1, seed=1)
    logged, _ = fit(
        Logs(step, train_step=lambda m, p, y: m.acc(p, y), acc=tc.BinaryAccuracy()), scored(640, skill=2), data
    )
    event = warnings()["passes-mixed"]
    assert figures(MIXED, event) == [near(logged["acc"]), near(sk.accuracy_score(data[1], data[0] > 0.5))]
    assert "training with evaluation" in event.message


def improving(m, p):
    return p if m.current_epoch else 1 - p


@pytest.mark.parametrize(
    ("make", "reference"),
    [
        (tc.BinaryAccuracy, lambda p, y: sk.accuracy_score(y, p > 0.5)),
        (tc.BinaryAUROC, lambda p, y: sk.roc_auc_score(y, p)),
    ],
)
def test_compute_with_no_reset(make, reference):
    module = Logs(lambda m, p, y: m.m.update(improving(m, p), y), lambda m: m.log("m", m.m.compute()), m=make())
    logged, _ = fit(module, scored(), scored(seed=1), max_epochs=2)
    event = warnings()["passes-mixed"]
    assert figures(MIXED, event) == [near(logged["m"]), near(reference(*scored(seed=1)))]
    assert event.subject == "self.log('m')"


def test_a_member_of_a_compute_group_with_no_reset():
    both = tm.MetricCollection({"precision": tc.BinaryPrecision(), "recall": tc.BinaryRecall()})
    module = Logs(lambda m, p, y: m.m.update(improving(m, p), y), lambda m: m.log_dict(m.m.compute()), m=both)
    fit(module, scored(), data := scored(seed=1), max_epochs=2)
    (event,) = [each for each in devicesafe.events() if each.subject == "self.log('recall')"]
    assert figures(MIXED, event)[1] == near(sk.recall_score(data[1], data[0] > 0.5))


def test_one_metric_under_a_name_for_each_loader():
    module = Logs(lambda m, p, y: (m.acc.update(p, y), m.log("acc", m.acc)), acc=tc.BinaryAccuracy())
    second = scored(skill=0, seed=1)
    trainer(DeviceSafe()).validate(module, [loader(*scored(skill=2)), loader(*second)], verbose=False)
    assert figures(MIXED, warnings()["passes-mixed"])[1] == near(sk.accuracy_score(second[1], second[0] > 0.5))


def test_a_mixed_value_that_is_only_printed():
    module = Logs(lambda m, p, y: m.m.update(improving(m, p), y), lambda m: m.m.compute(), m=tc.BinaryAccuracy())
    fit(module, scored(), scored(), max_epochs=2)
    assert warnings()["passes-mixed"].subject == "m"


@pytest.mark.parametrize("hook", ["on_validation_start", "on_validation_end"])
def test_a_shared_metric_that_is_reset_around_the_validation(hook):
    class Resets(pl.Callback):
        pass

    setattr(Resets, hook, lambda self, trainer, module: module.acc.reset())
    train_step = lambda m, p, y: (m.acc(p, y), m.log("train_acc", m.acc, on_step=False, on_epoch=True))  # noqa: E731
    module = Logs(lambda m, p, y: m.acc(p, y), train_step=train_step, acc=tc.BinaryAccuracy())
    training = scored(skill=2)
    logged, _ = fit(module, training, scored(skill=0), Resets())
    assert logged["train_acc"] < sk.accuracy_score(training[1], training[0] > 0.5) - 0.2
    assert warnings()["passes-mixed"].subject == "self.log('train_acc')"


def test_the_sanity_check_is_not_judged():
    data = scored(400, positives=0.12, skill=1.6)
    fit(with_f1s(**F1_MISTAKES["class"]), scored(), data, batch_size=8, num_sanity_val_steps=3)
    assert figures(MEAN, warnings()["mean-of-batches"])[1:] == [50, near(f1_of(data))]


class Writes(tm.MeanSquaredError):
    def compute(self):
        with Path("values.txt").open("a") as file:
            file.write("a value\n")
        return super().compute().sqrt()


def test_a_metric_that_does_more_than_compute_is_not_run_again():
    module = Logs(lambda m, p, y: m.log("rmse", m.rmse(p, y)), rmse=Writes())
    _, report = fit(module, scored(), scored(), pl.callbacks.EarlyStopping("rmse"))
    assert len(Path("values.txt").read_text().splitlines()) == 8
    assert report.headline.startswith("PARTLY CHECKED")


# ---- NaN -------------------------------------------------------------------------------------------------------------


def test_a_validation_loss_that_is_nan():
    _, report = fit(Logs(lambda m, p, y: m.log("loss", (p - 2).log().mean())), scored(), scored())
    assert report.headline == "NEEDS ATTENTION. A logged value is NaN: self.log('loss')."


@pytest.mark.parametrize(("bad_steps", "codes"), [(range(3, 8), ["logged-nan"]), ([3, 7], [])])
def test_a_program_that_skips_its_steps_whose_loss_is_nan(bad_steps, codes):
    class Skips(Logs):
        def training_step(self, batch, index):
            self.log("loss", loss := self.weight * (torch.nan if index in bad_steps else 1))
            return loss if loss.isfinite() else None

    fit(Skips(), scored(), scored())
    assert list(warnings()) == codes


# ---- a loss from rounded targets -------------------------------------------------------------------------------------


def near_1000(rows=256):
    targets = 1000 + 30 * torch.randn(rows)
    return (targets + torch.randn(rows)).bfloat16().float(), targets


@pytest.mark.parametrize("loss", [F.l1_loss, lambda p, y: (p.float() - y.view(-1).float()).abs().mean().item()])
def test_a_loss_from_rounded_targets(loss):
    preds, targets = near_1000()
    module = Logs(
        lambda m, p, y: (m.log("loss", loss(p, y)), m.mae(p, y), m.log("mae", m.mae)), mae=tm.MeanAbsoluteError()
    )
    logged = validate(module, (preds, targets), precision="bf16-true")
    true = sk.mean_absolute_error(targets, preds)
    assert figures(r"It is #, and # with", warnings()["loss-targets-rounded"]) == [near(logged["loss"]), near(true)]
    assert logged["mae"] == near(true)
    assert list(warnings()) == ["loss-targets-rounded"]


def test_a_long_evaluation_has_only_its_first_batches_watched():
    validate(Logs(lambda m, p, y: m.log("loss", F.l1_loss(p, y))), near_1000(3200), precision="bf16-true")
    assert "its first 16 batches" in warnings()["loss-targets-rounded"].message


def test_rounding_that_does_not_matter():
    net, x = torch.nn.Linear(8, 1), torch.randn(512, 8)
    module = Logs(lambda m, x, y: m.log("loss", F.l1_loss(m.net(x)[:, 0], y)), net=net)
    validate(module, (x, x.sum(1)), precision="bf16-true")
    assert not warnings()


# ---- sound uses ------------------------------------------------------------------------------------------------------


class Count(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("seen", torch.tensor(0.0), "sum")

    def update(self, preds, target):
        self.seen += len(target)

    def compute(self):
        return self.seen


class MovingAverage(Count):
    def update(self, preds, target):
        self.seen = 0.99 * self.seen + 0.01 * preds.mean()


def compute_and_reset(m):
    m.log("f1", m.f1.compute())
    m.f1.reset()


def best_so_far(m):
    m.best(m.f1.compute())
    m.log("best", m.best.compute())


def log_object(m, p, y):
    m.f1(p, y)
    m.log("f1", m.f1)


def rmse_as_loss(m, p, y):
    loss = m.rmse(p * m.weight, y.float())
    m.log("loss", loss, on_epoch=True)
    return loss


SOUND = {
    "the object": {"step": log_object},
    "the object beside a constant": {
        "step": lambda m, p, y: (m.auroc(p, y * 0), m.log("a", m.auroc), m.log("zero", 0.0))
    },
    "compute and reset": {"step": lambda m, p, y: m.f1(p, y), "end": compute_and_reset},
    "a mean of accuracies": {"step": lambda m, p, y: m.log("acc", m.acc(p, y))},
    "of squared errors": {"step": lambda m, p, y: m.log("mse", tm.functional.mean_squared_error(p, y))},
    "of sums": {"step": lambda m, p, y: m.log("kl", tm.functional.cosine_similarity(p.view(-1, 2), p.view(-1, 2) + 1))},
    "one metric for both, by batch": dict.fromkeys(("step", "train_step"), lambda m, p, y: m.log("a", m.acc(p, y))),
    "best so far": {"step": log_object, "end": best_so_far},
    "a training metric that spans epochs": {
        "train_step": lambda m, p, y: m.f1(p, y),
        "train_end": lambda m: m.log("f1", m.f1.compute()),
    },
    "a moving window": {"step": lambda m, p, y: m.window(p.mean()), "end": lambda m: m.log("w", m.window.compute())},
    "a count of all items": {
        "step": lambda m, p, y: m.count.update(p, y),
        "end": lambda m: m.log("n", m.count.compute()),
    },
    "a moving average": {"step": lambda m, p, y: m.ema.update(p, y), "end": lambda m: m.log("e", m.ema.compute())},
    "a step's own value": {"train_step": lambda m, p, y: m.log("f1", m.f1(p, y))},
    "the training loss": {"train_step": rmse_as_loss},
    "a MeanMetric beside a plain value": {"step": lambda m, p, y: (m.mean(p.max()), m.log("max", p.max()))},
    "the largest of the batches": {"step": lambda m, p, y: m.log("f1", m.f1(p, y), reduce_fx="max")},
}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("hooks", SOUND.values(), ids=SOUND)
def test_sound_uses_stay_quiet(hooks, precision):
    def shifting(hook):
        return lambda m, p, y: hook(m, improving(m, p), y)

    hooks = {name: shifting(hook) if name.endswith("step") else hook for name, hook in hooks.items()}
    metrics = {"f1": tc.BinaryF1Score(), "acc": tc.BinaryAccuracy(), "auroc": tc.BinaryAUROC(), "best": tm.MaxMetric()}
    metrics |= {
        "window": tm.aggregation.RunningMean(5),
        "count": Count(),
        "ema": MovingAverage(),
        "mean": tm.MeanMetric(),
    }
    module = Logs(**hooks, **metrics, rmse=tm.MeanSquaredError(squared=False))
    data = scored(250, positives=0.2, is_sorted=True)
    logged, report = fit(module, data, data, max_epochs=3, num_sanity_val_steps=2, precision=precision)
    assert logged
    assert not warnings()
    assert report.ok


def test_a_mean_over_single_images_is_a_score_of_its_own():
    images = torch.rand(12, 1, 8, 8)
    noisy = images + torch.randn_like(images) * torch.linspace(0.01, 0.3, 12).view(-1, 1, 1, 1)
    for batch_size, codes in ((1, []), (2, ["mean-of-batches"])):
        module = Logs(lambda m, p, y: m.log("psnr", m.psnr(p, y)), psnr=tm.image.PeakSignalNoiseRatio(data_range=1.0))
        validate(module, (noisy, images), batch_size)
        assert list(warnings()) == codes


def test_ignore_takes_the_logged_name():
    module = with_f1s(**F1_MISTAKES["class"])
    trainer(DeviceSafe(ignore="f1_of_batches")).validate(
        Logs(lambda m, p, y: m.log("f1_of_batches", m.f1(p, y)), f1=module.f1),
        loader(*scored(400, positives=0.12), batch_size=8),
        verbose=False,
    )
    assert not warnings()


# ---- what decides ----------------------------------------------------------------------------------------------------


def test_the_true_values_would_have_picked_another_epoch(capsys):
    scores, labels = scored(256, is_sorted=True)
    is_mixed_batch = torch.arange(256) // 32 == int((labels == 0).sum()) // 32
    # The first epoch is perfect in the one batch that has both classes, and wrong elsewhere.
    first = torch.where(is_mixed_batch, labels.float(), 1 - scores)

    def step(m, p, y, first):
        m.log("auroc", m.auroc(p if m.current_epoch else first, y))

    checkpoint = pl.callbacks.ModelCheckpoint(monitor="auroc", mode="max")
    stopping = pl.callbacks.EarlyStopping("auroc", mode="max")
    module, data = Logs(step, auroc=tc.BinaryAUROC()), (scores, labels, first)
    _, report = fit(module, data, data, checkpoint, stopping, max_epochs=2, enable_checkpointing=True)
    assert "epoch=0" in checkpoint.best_model_path
    found = figures(
        r"pick epoch #, whose true value is #\. .* picked epoch #, with #", warnings()["monitored-value-off"]
    )
    assert found == [0, near(sk.roc_auc_score(labels, first)), 1, near(sk.roc_auc_score(labels, scores))]
    assert report.headline.startswith("NEEDS ATTENTION. EarlyStopping and ModelCheckpoint go by auroc")
    assert "[monitored-value-off]" in capsys.readouterr().err.splitlines()[1]


def test_another_checks_warning_about_what_a_scheduler_monitors():
    class Scheduled(Logs):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "r2"}}

    targets = 1e5 + torch.randn(256)
    module = Scheduled(lambda m, p, y: (m.r2.update(p, y), m.log("r2", m.r2)), r2=tm.R2Score())
    _, report = fit(module, scored(), (targets + 0.5, targets))
    assert report.headline.startswith("NEEDS ATTENTION. ReduceLROnPlateau goes by r2, which is off (variance-lost).")


def test_a_warning_about_another_value_decides_nothing():
    def step(m, p, y):
        m.log_dict({"f1": m.f1(p, y), "loss": (p - y).square().mean()})

    fit(with_f1s(step=step), scored(), scored(positives=0.12), pl.callbacks.EarlyStopping("loss"), batch_size=8)
    assert list(warnings()) == ["mean-of-batches"]
