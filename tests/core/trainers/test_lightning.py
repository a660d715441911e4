import collections
import copy
import json

import lightning.pytorch as pl
import pytest
import torch
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_absolute_error, r2_score
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError, MeanMetric, Metric, R2Score, SumMetric
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.text import Perplexity

import devicesafe
from devicesafe.lightning import DeviceSafe
from tests.support.helpers import Scorer, events, is_users_call, loader, logged, trainer
from tests.support.lightning_runs import Batch, Regression, trained
from tests.support.models import Features

BF16 = {"precision": "bf16-true"}


def constant(batches=600):
    return loader(torch.full((batches,), 2.5), batch_size=1)


@pytest.mark.parametrize("stage", ["fit", "validate", "test"])
def test_the_mean_of_600_values(stage):
    assert logged(Scorer(MeanMetric), constant(), stage=stage, **BF16) == 4.0
    assert logged(Scorer(MeanMetric), constant(), DeviceSafe(), stage=stage, **BF16) == 2.5


@pytest.mark.parametrize(("make", "reference"), [(MeanAbsoluteError, mean_absolute_error), (R2Score, r2_score)])
def test_diabetes(make, reference):
    x, y = load_diabetes(return_X_y=True)
    preds, target = (
        torch.tensor(v).bfloat16().float().repeat(50) for v in (LinearRegression().fit(x, y).predict(x), y)
    )
    right = reference(target.double(), preds.double())
    assert logged(Scorer(make), loader(preds, target), **BF16) != pytest.approx(right, rel=0.1)
    assert logged(Scorer(make), loader(preds, target), DeviceSafe(), **BF16) == pytest.approx(right, rel=1e-4)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("16-true", torch.float16)])
def test_perplexity_over_a_long_epoch(precision, dtype):
    logits, target = torch.randn(1600, 16, 24).to(dtype).float(), torch.randint(24, (1600, 16))
    right = float(torch.nn.functional.cross_entropy(logits.double().flatten(0, 1), target.flatten()).exp())
    data = loader(logits, target, batch_size=4)
    assert logged(Scorer(Perplexity), data, precision=precision) != pytest.approx(right, rel=0.05)
    assert logged(Scorer(Perplexity), data, DeviceSafe(), precision=precision) == pytest.approx(right, rel=1e-4)


class Images(Scorer):
    def step(self, metric, batch):
        metric.update(batch[0], real=True)
        metric.update(batch[0] // 2, real=False)
        self.log("value", metric, on_epoch=True, batch_size=1)


def test_fid_with_a_small_network():
    module = Images(lambda: FrechetInceptionDistance(Features()))
    data = loader(torch.randint(256, (64, 3, 8, 8), dtype=torch.uint8))
    right = logged(copy.deepcopy(module), data)
    with pytest.raises(RuntimeError):
        logged(copy.deepcopy(module), data, **BF16)
    assert logged(module, data, DeviceSafe(), **BF16) == right


class Late(Scorer):
    def __init__(self, hook, keep):
        super().__init__(lambda: None)
        self.hook, self.keep, self.store = hook, keep, {}

    def make(self, hook):
        if hook == self.hook and not self.store:
            self.store["metric"] = metric = SumMetric()
            if self.keep == "attribute":
                self.metric = metric

    def setup(self, stage):
        self.make("setup")

    def configure_model(self):
        self.make("configure_model")

    def on_validation_epoch_start(self):
        self.make("epoch")

    def validation_step(self, batch, index):
        self.make("step")
        self.step(self.store["metric"], batch)


@pytest.mark.parametrize("hook", ["setup", "configure_model", "epoch", "step"])
@pytest.mark.parametrize(("keep", "path"), [("attribute", "metric"), ("dict", "store.metric")])
def test_metrics_are_found_wherever_and_whenever_they_are_made(hook, keep, path):
    assert logged(Late(hook, keep), constant(), DeviceSafe(), **BF16) == 1500
    assert path in {event.subject for event in events("upcast")}


def test_a_late_metric_can_be_ignored():
    logged(Late("step", "attribute"), constant(4), DeviceSafe(ignore="metric"), **BF16)
    assert not devicesafe.events()
    logged(Late("step", "attribute"), constant(4), DeviceSafe(ignore="another"), **BF16)
    assert {event.subject for event in events("upcast")} == {"metric"}


def test_metrics_of_other_callbacks_and_in_predict():
    class Counter(pl.Callback):
        total = None

        def on_predict_batch_end(self, trainer, module, outputs, batch, *_):
            self.total = self.total if self.total is not None else SumMetric()
            self.total.update(batch[0])

    counter, module = Counter(), Scorer(SumMetric)
    module.forward = lambda batch: batch
    trainer(counter, DeviceSafe(), **BF16).predict(module, constant(2))
    assert [event.subject for event in events("upcast")][-1] == "callbacks.0.Counter.total"


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_frozen_dataclass_as_the_batch(precision):
    data = DataLoader([Batch(torch.ones(2))] * 3, None, collate_fn=lambda batch: batch)
    with pytest.raises(ValueError, match="frozen"):
        logged(Scorer(SumMetric), data, precision=precision)
    assert logged(Scorer(SumMetric), data, DeviceSafe(), precision=precision) == 6


@pytest.mark.parametrize("audit", ["auto", "always"])
def test_a_healthy_run_is_bit_identical(audit):
    assert trained(DeviceSafe(audit=audit)) == trained()
    assert not events("fallback", "repair", "fault", "precision", "upcast", "move")


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_model_stays_compiled(whole):
    torch._dynamo.reset()
    runs = []

    def backend(graph, inputs):
        is_net = "linear" in graph.code or any(node.op == "call_module" for node in graph.graph.nodes)
        return lambda *args: runs.append(is_net and is_users_call()) or graph(*args)

    def prepare(module):
        if whole:
            module.log = lambda name, metric, **_: None  # Dynamo cannot trace self.log, with or without us
            return torch.compile(module, backend=backend)
        module.net = torch.compile(module.net, backend=backend)
        return module

    assert trained(DeviceSafe(), prepare=prepare) == trained()
    assert sum(runs) == 8


def hooks():
    return vars(Metric)["__init__"], vars(Metric)["__setstate__"], pl.core.hooks.move_data_to_device


def test_nothing_leaks_after_an_exception():
    class Failing(Scorer):
        def step(self, metric, batch):
            raise KeyError("mine")

    before, run = hooks(), trainer(DeviceSafe(), **BF16)
    with pytest.raises(KeyError, match="mine"):
        run.validate(Failing(SumMetric), constant(2))
    assert hooks() == before
    assert type(SumMetric()) is SumMetric
    assert not {"convert_module", "convert_input"} & set(vars(run.precision_plugin))


def test_checkpoints_do_not_mention_us(tmp_path):
    run = trainer(DeviceSafe())
    run.fit(Scorer(SumMetric), constant(2))
    run.save_checkpoint(tmp_path / "last.ckpt")
    assert b"devicesafe" not in (tmp_path / "last.ckpt").read_bytes().lower()


def test_the_summary_and_the_file(tmp_path, capsys):
    logged(
        Scorer(SumMetric),
        constant(5),
        DeviceSafe(log_file="log.jsonl"),
        DeviceSafe(log_file="log.jsonl"),
        **BF16,
    )
    printed = capsys.readouterr().err
    assert printed.count("devicesafe summary of validate") == printed.count("Checked: 3 metrics") == 1
    assert {event.subject for event in events("upcast")} == {"fitted", "validated", "tested"}
    start, *lines, end = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert (start["kind"], end["kind"], end["metrics"]) == ("start", "stage", ["fitted", "tested", "validated"])
    counts = collections.Counter()
    for line in lines:
        counts[line["subject"], line["code"]] += line["count"]
    assert counts == {(event.subject, event.code): event.count for event in devicesafe.events()}


@pytest.mark.once
def test_tensorboard_gets_the_messages(tmp_path):
    pytest.importorskip("tensorboard")
    targets, logger = 1e5 + torch.randn(64), pl.loggers.TensorBoardLogger(tmp_path)
    logged(Scorer(R2Score), loader(targets + 1, targets), DeviceSafe(), logger=logger)
    assert b"[precision] validated" in b"".join(path.read_bytes() for path in tmp_path.rglob("events.*"))


def test_a_metrics_own_options_outrank_the_callbacks():
    module = Scorer(lambda: devicesafe.wrap(MeanMetric(), metric_dtype="float64"))
    logged(module, constant(2), DeviceSafe())
    assert module.validated.mean_value.dtype == torch.float64


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize(("switch", "explicit", "value"), [("1", 0, 2.5), ("1", 1, 2.5), ("0", 1, 4.0), ("", 0, 4.0)])
def test_the_environment_switch(monkeypatch, package, switch, explicit, value):
    package = pytest.importorskip(package)
    monkeypatch.setenv("DEVICESAFE", switch)

    class Module(package.LightningModule):
        step, validation_step = Scorer.step, Scorer.validation_step

    module = Module()
    module.validated = MeanMetric()
    assert logged(module, constant(), *[DeviceSafe()] * explicit, package=package, **BF16) == value


@pytest.mark.once
def test_lightning_cli_and_hydra(tmp_path, monkeypatch):
    hydra = pytest.importorskip("hydra.utils")
    from lightning.pytorch.cli import LightningCLI
    from omegaconf import OmegaConf

    options = "fallback: never, ignore: [a, b], audit_budget: 0.1, log_file: log.jsonl"
    (tmp_path / "run.yaml").write_text(
        "trainer:\n  callbacks:\n  - class_path: devicesafe.lightning.DeviceSafe\n    init_args: {" + options + "}\n"
    )
    monkeypatch.setattr("sys.argv", ["train.py", "--config", "run.yaml"])
    cli = LightningCLI(Regression, run=False)
    right = devicesafe.Config(fallback="never", ignore=["a", "b"], audit_budget=0.1, log_file="log.jsonl")
    assert cli.trainer.callbacks[0].config == right
    cli.trainer.fit_loop.max_epochs = 1
    cli.trainer.fit(cli.model, loader(torch.randn(4, 4), torch.randn(4)))
    text = "{_target_: devicesafe.lightning.DeviceSafe, " + options + "}"
    assert hydra.instantiate(OmegaConf.create(text)).config == right


def test_a_wrong_option_fails_when_the_callback_is_made():
    with pytest.raises(devicesafe.DeviceSafeError, match="unknown option 'fall_back'"):
        DeviceSafe(fall_back="never")
    with pytest.raises(devicesafe.DeviceSafeError, match=r"missing\.toml: cannot be read"):
        DeviceSafe(catalog="missing.toml")
