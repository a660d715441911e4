"""The mistakes that Composer lets a program make with logged values."""

import pytest
import torch
from sklearn import metrics as sk
from torchmetrics import MeanMetric
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score
from torchmetrics.functional.classification import binary_f1_score

from tests.support.helpers import loader
from tests.support.logging_runs import figures, scored, warnings

composer = pytest.importorskip("composer")
DATA = scored(400, positives=0.12, skill=1.6)


class Model(composer.ComposerModel):
    def __init__(self, metric, update):
        super().__init__()
        self.weight, self.metric, self.update = torch.nn.Parameter(torch.ones(())), metric, update
        self.own = BinaryAccuracy()

    def forward(self, batch):
        self.own.update(batch[1].float(), batch[1])
        return batch[0] * self.weight

    def loss(self, outputs, batch):
        return outputs.mean() * 0

    def eval_forward(self, batch, outputs=None):
        self.own.update(*batch)
        return batch[0]

    def get_metrics(self, is_train=False):
        return {} if is_train else {"f1": self.metric}

    def update_metric(self, batch, outputs, metric):
        self.update(metric, outputs, batch[1])


def fit(model, *callbacks):
    from devicesafe.composer import DeviceSafe

    data, optimizer = loader(*DATA, batch_size=8), torch.optim.SGD([model.weight], 0.1)
    options = {"train_dataloader": data, "eval_dataloader": data, "max_duration": "2ep", "progress_bar": False}
    trainer = composer.Trainer(model=model, optimizers=optimizer, callbacks=[DeviceSafe(), *callbacks], **options)
    trainer.fit()
    trainer.close()
    return float(trainer.state.eval_metrics["eval"]["f1"].compute())


def test_a_mean_metric_of_batches_values_that_stops_training():
    stopper = composer.callbacks.EarlyStopper("f1", "eval", comp="greater", patience="5ep")
    logged = fit(Model(MeanMetric(), lambda metric, p, y: metric.update(binary_f1_score(p, y))), stopper)
    found = figures(r", #, is the mean of # .* it is #\.", warnings()["mean-of-batches"])
    assert found == pytest.approx([logged, 50, sk.f1_score(DATA[1], DATA[0] > 0.5)], rel=1e-3)
    assert warnings()["monitored-value-off"].message.startswith("EarlyStopper goes by metrics/eval/f1")


def test_the_models_own_metric_mixes_training_with_evaluation():
    class Logs(composer.Callback):
        def eval_end(self, state, logger):
            logger.log_metrics({"accuracy": state.model.own.compute()})
            state.model.own.reset()

    fit(Model(BinaryF1Score(), lambda metric, p, y: metric.update(p, y)), Logs())
    event = warnings()["passes-mixed"]
    assert event.subject == "accuracy"
    assert figures(r"alone gives #\.", event) == pytest.approx([sk.accuracy_score(DATA[1], DATA[0] > 0.5)], rel=1e-3)


@pytest.mark.parametrize("update", [lambda metric, p, y: metric.update(p, y), lambda metric, p, y: metric(p, y)])
def test_composers_own_way_is_sound(update):
    assert fit(Model(BinaryF1Score(), update)) == pytest.approx(sk.f1_score(DATA[1], DATA[0] > 0.5))
    assert not warnings()
