"""The callback for Hugging Face's Trainer."""

import gc
import json
import pickle
import re
import weakref

import pytest
import torch
from sklearn import metrics
from torchmetrics import MeanSquaredError
from torchmetrics.functional import mean_squared_error

import devicesafe
from devicesafe.cli import main
from tests.support.helpers import ROOT, WARNINGS, events, python, values

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
DeviceSafe = devicesafe.transformers.DeviceSafe

WHEN_TO_EVALUATE = (
    "eval_strategy" if hasattr(transformers.TrainingArguments, "eval_strategy") else "evaluation_strategy"
)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))

    def forward(self, x, labels):
        preds = self.layers(x.to(self.layers[0].weight.dtype))[:, 0]
        return {"loss": (preds - labels / 300).square().mean(), "preds": preds}


DATA = [{"x": x, "labels": 300 + x[0]} for x in torch.randn(64, 16, generator=torch.Generator().manual_seed(0))]


def make(*callbacks, model=None, compute_metrics=None, data=DATA, **options):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "num_train_epochs": 1}
    args = transformers.TrainingArguments("out", **quiet | options)
    datasets = {"train_dataset": data, "eval_dataset": data}
    return transformers.Trainer(
        model or Net(), args, compute_metrics=compute_metrics, callbacks=list(callbacks), **datasets
    )


def half_precision_scores():
    metric = MeanSquaredError()

    def compute(output):
        preds, target = torch.tensor(output.predictions).half(), torch.tensor(output.label_ids).half()
        exact = metrics.mean_squared_error(target.double(), preds.double())
        return {
            "class": float(metric(preds, target)),
            "function": float(mean_squared_error(preds, target)),
            "exact": exact,
        }

    return compute


@pytest.mark.parametrize("stage", ["train", "evaluate", "predict"])
def test_metrics_are_right_in_each_stage(stage, capsys):
    def scores(*callbacks):
        run = make(*callbacks, compute_metrics=half_precision_scores(), **{WHEN_TO_EVALUATE: "epoch"})
        result = getattr(run, stage)(*[DATA] * (stage == "predict"))
        found = result.metrics if stage == "predict" else next(x for x in run.state.log_history if "eval_loss" in x)
        return [value for name in ("class", "function", "exact") for key, value in found.items() if key.endswith(name)]

    *found, exact = scores(DeviceSafe())
    assert found == pytest.approx([exact] * 2, rel=1e-5)
    assert scores()[:2] == [float("inf")] * 2
    printed = capsys.readouterr().err
    assert printed.count(f"devicesafe summary of {stage}") == printed.count("Checked: 2 metrics") == 1


@pytest.mark.parametrize("options", [{}, {"bf16": True, "gradient_accumulation_steps": 2}])
def test_a_healthy_run_is_untouched(options):
    runs = []
    for callbacks in ([], [DeviceSafe(audit="always")]):
        runs.append(make(*callbacks, **options))  # which sets the seed
        runs[-1].train()
    torch.testing.assert_close(runs[0].model.state_dict(), runs[1].model.state_dict(), rtol=0, atol=0)
    assert [list(entry) for entry in runs[0].state.log_history] == [list(entry) for entry in runs[1].state.log_history]
    assert not events(*WARNINGS)


def test_a_result_that_a_step_stores_by_index_keeps_stocks_dtype():
    class Storing(Net):
        def forward(self, x, labels):
            found = super().forward(x, labels)
            preds = found["preds"].detach()
            torch.zeros(8, dtype=preds.dtype)[torch.arange(2)] = mean_squared_error(preds, preds * 2).expand(2)
            return found

    runs = []
    for callbacks in ([], [DeviceSafe()]):
        runs.append(make(*callbacks, model=Storing(), bf16=True))
        runs[-1].train()
    torch.testing.assert_close(runs[0].model.state_dict(), runs[1].model.state_dict(), rtol=0, atol=0)


def test_events_reach_the_loggers_and_the_log_file(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    make(DeviceSafe(log_file="log.jsonl"), model=Net().half(), optim="adamw_torch", report_to="tensorboard").train()
    event, hidden = events("precision")
    assert hidden.code == "bad-loss-hidden"
    assert "addcdiv" in event.op
    assert event.subject.startswith("layers.")
    assert event.code in [json.loads(line).get("code") for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    (file,) = tmp_path.rglob("events.out.*")
    assert accumulator.EventAccumulator(str(file)).Reload().Scalars("train/devicesafe/precision")[0].value == 2


@pytest.mark.parametrize("is_added_later", [False, True])
def test_an_exception_undoes_everything(is_added_later):
    run = make() if is_added_later else make(DeviceSafe())
    if is_added_later:
        run.add_callback(DeviceSafe)
    run.model.layers.register_forward_hook(lambda *args: 1 / 0)
    for stage in (run.train, run.evaluate):
        with pytest.raises(ZeroDivisionError):
            stage()
        assert "training_step" not in vars(run)
        assert not vars(mean_squared_error)


def test_an_evaluation_that_it_comes_too_late_for_is_said():
    run = make(compute_metrics=half_precision_scores())
    run.add_callback(DeviceSafe())
    with pytest.warns(devicesafe.DeviceSafeWarning, match="NOT cover this evaluation"):
        assert run.evaluate()["eval_class"] == float("inf")
    assert run.evaluate()["eval_class"] < float("inf")


def test_nothing_of_it_is_in_checkpoints_and_the_trainer_can_be_freed(tmp_path):
    run = make(DeviceSafe(), save_strategy="epoch")
    run.train()
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert files
    assert not [path for path in files if b"devicesafe" in path.read_bytes().lower()]
    assert run.__reduce_ex__(pickle.DEFAULT_PROTOCOL)[1][0] is transformers.Trainer
    model = weakref.ref(run.model)
    del run
    gc.collect()
    assert model() is None


@pytest.mark.once
def test_the_trainers_example_and_devicesafe_run_which_adds_the_callback(tmp_path):
    source = (ROOT / "examples" / "transformers_trainer.py").read_text()
    (tmp_path / "plain.py").write_text(re.sub(r"from devicesafe.*|, callbacks=\[DeviceSafe\(\)\]", "", source))
    for command in ([ROOT / "examples" / "transformers_trainer.py"], ["-m", "devicesafe", "run", "plain.py"]):
        done = python(*command)
        assert done.stderr.count("did not move once") == done.stderr.count("devicesafe summary of train") == 1
        assert int(re.search(r"(\d+)% of the weights have moved", done.stdout)[1]) < 50


@pytest.mark.once
def test_the_accelerate_example():
    done = python(ROOT / "examples" / "accelerate_loop.py")
    found, right = values(done)
    assert found == pytest.approx(right, abs=1e-4)
    assert right > 0.4
    assert "[upcast] r2_score" in done.stdout


def test_an_evaluation_that_runs_no_step_is_said_to_be_unseen():
    class WithEvaluator(transformers.Trainer):
        def evaluate(self):
            return {"eval_loss": self.model(torch.ones(2))}

    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to="none")
    WithEvaluator(torch.nn.Linear(2, 1), arguments, callbacks=[callback := DeviceSafe()]).evaluate()
    assert callback.report.headline.startswith("NOT COVERED")
    assert "any model that it ran was not checked" in callback.report.caveats[0]


def test_batches_that_are_too_large_are_no_stages_of_their_own():
    class NeedsSmallBatches(torch.nn.Linear):
        def forward(self, x):
            if len(x) > 6:
                raise RuntimeError("CUDA out of memory.")
            return {"loss": super().forward(x).mean()}

    callback = DeviceSafe(audit="always", log_file="log.jsonl")
    options = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", auto_find_batch_size=True, max_steps=3, **options)
    rows = [{"x": row} for row in torch.randn(32, 2)]
    transformers.Trainer(NeedsSmallBatches(2, 1), arguments, train_dataset=rows, callbacks=[callback]).train()
    assert callback.report.ok
    assert main(["report", "log.jsonl", "--min-coverage", "0.5"]) == 0
