"""Generated programs that log their metrics rightly or wrongly: python -m tests.programs.logged [SEED ...]

Each runs under the default callback. A mistake must be told if it moves some evaluation's value by more than 1%, by
scikit-learn in float64, and a sound program never is. Either way it logs what it logs without the check.
"""

import argparse
import collections
import contextlib
import dataclasses
import importlib.util
import io
import logging
import random
import sys
import warnings

import lightning.pytorch as pl
import numpy as np
import torch
import torchmetrics as tm
from sklearn import metrics as sk
from torchmetrics import classification as tc
from torchmetrics import functional as tf

import devicesafe
from tests.support.helpers import loader, trainer

COUNT, EPOCHS = 600, 3
CODES = {"mean-of-batches", "passes-mixed", "loss-targets-rounded"}
# Each has a class, a function, scikit-learn's, and whether it is a mean over rows.
SCORES = {
    "accuracy": (tc.BinaryAccuracy, tf.classification.binary_accuracy, lambda y, p: sk.accuracy_score(y, p > 0.5), 1),
    "f1": (tc.BinaryF1Score, tf.classification.binary_f1_score, lambda y, p: sk.f1_score(y, p > 0.5), 0),
    "auroc": (tc.BinaryAUROC, tf.classification.binary_auroc, sk.roc_auc_score, 0),
    "mse": (tm.MeanSquaredError, tf.mean_squared_error, sk.mean_squared_error, 1),
    "mae": (tm.MeanAbsoluteError, tf.mean_absolute_error, sk.mean_absolute_error, 1),
    "r2": (tm.R2Score, tf.r2_score, sk.r2_score, 0),
}
WAYS = (
    *("object", "compute and reset", "batch value", "batch value of a function", "batch value of a collection"),
    *("batch value of a new metric", "mean by hand", "MeanMetric", "no reset", "shared with training", "own loss"),
)
ONLY_LIGHTNING = ("object", "own loss", *(way for way in WAYS if way.startswith("batch value")))


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    host: str
    way: str
    score: str
    precision: str
    batch_size: int
    rows: int
    is_sorted: bool
    sanity_steps: int
    centre: int

    @property
    def is_sound(self):
        if self.way == "own loss":
            return self.precision != "bf16-true"
        if self.way in ("mean by hand", "MeanMetric"):  # these do not weight a short last batch
            return SCORES[self.score][3] and self.rows % self.batch_size == 0
        return self.way in WAYS[:2] or (self.way.startswith("batch value") and SCORES[self.score][3])

    @property
    def can_run_here(self):
        return importlib.util.find_spec("accelerate" if self.host == "transformers" else self.host) is not None


def generate(seed):
    pick = random.Random(seed).choice
    host = pick(("lightning",) * 4 + ("composer", "transformers"))
    way = pick([each for each in WAYS if host == "lightning" or each not in ONLY_LIGHTNING])
    score = "mae" if way == "own loss" else pick(list(SCORES))
    precision = pick(("32-true", "32-true", "bf16-mixed", "bf16-true")) if host == "lightning" else "32-true"
    centre = pick((0, 1000)) if score in ("mse", "mae") else 0
    sizes = pick((8, 16, 32)), pick((96, 100, 128))
    return Program(seed, host, way, score, precision, *sizes, pick((True, False)), pick((0, 2)), centre)


class Work(torch.nn.Module):
    """The user's code. Its predictions get better with each epoch, and are best on the training data."""

    def __init__(self, program):
        super().__init__()
        self.program, self.weight = program, torch.nn.Parameter(torch.ones(()))
        make, self.function = SCORES[program.score][:2]
        self.metric, self.mean, self.both = make(), tm.MeanMetric(), tm.MetricCollection({"value": make()})
        self.kept, self.preds, self.epochs = [], [], []

    def data(self):
        program, generator = self.program, torch.Generator().manual_seed(self.program.seed)
        truth, noise = torch.randn(2, program.rows, generator=generator)
        truth = truth.sort().values if program.is_sorted else truth
        if program.score in ("mse", "mae", "r2"):
            return truth, noise, program.centre + 10 * truth
        return truth - 0.7, noise, (truth > 0.7).long()

    def predict(self, truth, noise, is_training):
        guess = truth.float() + noise.float() * (0.1 if is_training else 0.8 / (1 + 2 * len(self.epochs)))
        is_regression = self.program.score in ("mse", "mae", "r2")
        return (self.program.centre + 10 * guess if is_regression else guess.sigmoid()).to(truth.dtype)

    def training_step(self, truth, noise, labels):
        if self.program.way == "shared with training":
            self.metric.update(self.predict(truth, noise, True), labels)
        return self.weight.square()

    def evaluation_step(self, truth, noise, labels):
        """Return what is to be logged for the batch, if anything."""
        way, preds = self.program.way, self.predict(truth, noise, False)
        self.preds += preds.tolist()
        values = {
            "batch value": lambda: self.metric(preds, labels),
            "batch value of a function": lambda: self.function(preds, labels),
            "batch value of a collection": lambda: self.both(preds, labels)["value"],
            "batch value of a new metric": lambda: SCORES[self.program.score][0]()(preds, labels),
            "mean by hand": lambda: self.kept.append(self.metric(preds, labels).item()),
            "MeanMetric": lambda: self.mean.update(self.function(preds, labels)),
            "own loss": lambda: torch.nn.functional.l1_loss(preds, labels),
            "object": lambda: self.metric.update(preds, labels) or self.metric,
        }
        return values.get(way, lambda: self.metric.update(preds, labels))()

    def end_evaluation(self):
        """Return what is to be logged for the evaluation, if anything."""
        way, metric = self.program.way, self.mean if self.program.way == "MeanMetric" else self.metric
        if way == "mean by hand":
            kept, self.kept = self.kept, []
            return float(np.mean(kept))
        if way in ONLY_LIGHTNING:
            return None
        value = metric.compute().item()
        if way != "no reset":
            metric.reset()
        return value

    def record(self, value, is_sanity_check=False):
        preds, self.preds = np.array(self.preds), []
        if not is_sanity_check:
            self.epochs.append((float(value), SCORES[self.program.score][2](self.data()[2].double().numpy(), preds)))


def lightning(work, options_of_ours):
    from devicesafe.lightning import DeviceSafe

    class Module(pl.LightningModule):
        def training_step(self, batch, index):
            return self.work.training_step(*batch)

        def validation_step(self, batch, index):
            if (value := self.work.evaluation_step(*batch)) is not None:
                self.log("value", value)

        def on_validation_epoch_end(self):
            if (value := self.work.end_evaluation()) is not None:
                self.log("value", value)

        def on_validation_end(self):
            self.work.record(self.trainer.callback_metrics["value"], self.trainer.sanity_checking)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    program, module = work.program, Module()
    module.work, data = work, loader(*work.data(), batch_size=program.batch_size)
    options = {"precision": program.precision, "max_epochs": EPOCHS, "num_sanity_val_steps": program.sanity_steps}
    trainer(DeviceSafe(**options_of_ours), **options).fit(module, data, data)


def composer(work, options_of_ours):
    import composer

    from devicesafe.composer import DeviceSafe

    class Model(composer.ComposerModel):
        def forward(self, batch):
            return self.work.training_step(*batch)

        def loss(self, outputs, batch):
            return outputs

        def eval_forward(self, batch, outputs=None):
            self.work.evaluation_step(*batch)
            return batch[0]

        def get_metrics(self, is_train=False):
            return {} if is_train else {"batches": tm.SumMetric()}  # without one, it does not evaluate

        def update_metric(self, batch, outputs, metric):
            metric.update(1.0)

    class Logs(composer.Callback):
        def eval_end(self, state, logger):
            logger.log_metrics({"value": (value := work.end_evaluation())})
            work.record(value)

    model, data = Model(), loader(*work.data(), batch_size=work.program.batch_size)
    model.work = work
    options = {"train_dataloader": data, "eval_dataloader": data, "max_duration": f"{EPOCHS}ep", "progress_bar": False}
    callbacks = [DeviceSafe(**options_of_ours), Logs()]
    run = composer.Trainer(model=model, optimizers=torch.optim.SGD([work.weight], 0.1), callbacks=callbacks, **options)
    run.fit()
    run.close()


def transformers(work, options_of_ours):
    import transformers as hf

    from devicesafe.transformers import DeviceSafe

    class Model(torch.nn.Module):
        def forward(self, truth, noise, labels):
            if not self.training:
                self.work.evaluation_step(truth, noise, labels)
            return {"loss": self.work.training_step(truth, noise, labels) if self.training else truth.sum(), "x": truth}

    def compute_metrics(outputs):
        work.record(value := work.end_evaluation())
        return {"value": value}

    model = Model()
    model.work = work
    rows = [dict(zip(("truth", "noise", "labels"), row, strict=True)) for row in zip(*work.data(), strict=True)]
    when = "eval_strategy" if hasattr(hf.TrainingArguments, "eval_strategy") else "evaluation_strategy"
    options = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", when: "epoch"}
    arguments = hf.TrainingArguments(
        "out", num_train_epochs=EPOCHS, per_device_eval_batch_size=work.program.batch_size, **options
    )
    parts = {"train_dataset": rows, "eval_dataset": rows, "compute_metrics": compute_metrics}
    hf.Trainer(
        model, arguments, torch.utils.data.default_collate, callbacks=[DeviceSafe(**options_of_ours)], **parts
    ).train()


def run(program, **options):
    """Return each evaluation's logged and true value, and whether the check has warned."""
    devicesafe.events(clear=True)
    work = Work(program)
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        globals()[program.host](work, options)
    return work.epochs, bool(CODES & {event.code for event in devicesafe.events()})


def judge(program):
    """Return the sort of the outcome. It starts with "BROKEN" if that is not as it should be."""
    epochs, is_told = run(program)
    if epochs != run(program, checks=["ops", "compiled", "precision", "functions", "ranks"])[0]:
        return "BROKEN: the check has changed a value"
    error = max(abs(logged - true) / max(abs(true), 1e-6) for logged, true in epochs)
    if program.is_sound:
        return "BROKEN: a sound program was told" if is_told else "sound, and quiet"
    if error > 0.0101:
        return "off by over 1%, and told" if is_told else f"BROKEN: off by {error:.1%}, and untold"
    if is_told and error < 0.0099:
        return f"BROKEN: told, and off by only {error:.2%}"
    return "a mistake that moves the value by under 1%"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.programs.logged", description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help=f"the default is all below {COUNT}")
    parser.add_argument("--host", action="append", help="run only the programs of this trainer")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    counts = collections.Counter()
    for program in map(generate, options.seeds or range(COUNT)):
        if program.can_run_here and program.host in (options.host or [program.host]):
            counts[outcome := judge(program)] += 1
            if outcome.startswith("BROKEN"):
                print(f"{program}\n    {outcome}")
    print(*(f"{count:5} {what}" for what, count in sorted(counts.items())), sep="\n")
    return int(not counts or any(what.startswith("BROKEN") for what in counts))


if __name__ == "__main__":
    sys.exit(main())
