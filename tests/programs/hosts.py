"""Running a program's work in each trainer, and in a loop of its own. Each function returns the `Work`."""

import functools

import torch
from torch.utils.data import DataLoader, DistributedSampler

from tests.programs.work import BATCH_SIZE, COLLATES, EPOCHS, Work, hook, items

device = torch.device("cpu")  # of Lightning's programs; `on_device.py` sets another


def loaders(program, splits):
    def load(rows):
        sampler = DistributedSampler(rows, shuffle=False) if splits and program.ranks > 1 else None
        return DataLoader(rows, BATCH_SIZE, sampler=sampler, collate_fn=COLLATES[program.collate])

    return [load(rows) for rows in items(program)]


def lightning(program, has_callback):
    import lightning.pytorch as pl

    from tests.support.devices import trainer_on
    from tests.support.helpers import trainer

    logs_the_metric = program.kind in ("class", "own") and program.precision != "64-true"  # it logs in float32

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.work = Work(program, casts=False)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return hook(program, batch)

        def training_step(self, batch, index):
            return self.work.training_step(batch)

        def validation_step(self, batch, index):
            self.work.evaluation_step(batch)
            if logs_the_metric:
                self.log("value", self.work.evaluation_metric, batch_size=len(batch["x"]))

        def on_validation_end(self):
            self.work.end_epoch("evaluation", self.trainer.callback_metrics["value"] if logs_the_metric else None)

        def on_train_epoch_end(self):
            self.work.end_epoch("training")

        def configure_optimizers(self):
            scheduler = self.work.scheduler()
            return [scheduler.optimizer], [{"scheduler": scheduler, "interval": "step"}]

    callbacks = []
    if has_callback:
        from devicesafe.lightning import DeviceSafe

        callbacks.append(DeviceSafe())
    ranks = {"strategy": "ddp", "devices": program.ranks} if program.ranks > 1 else {}
    module = Module()
    make = trainer if device.type == "cpu" else functools.partial(trainer_on, device)
    make(*callbacks, precision=program.precision, max_epochs=EPOCHS, **ranks).fit(module, *loaders(program, False))
    return module.work


def composer(program, has_callback):
    import composer

    work = Work(program, casts=True)

    class Model(composer.ComposerModel):
        def __init__(self):
            super().__init__()
            self.work = work

        def forward(self, batch):
            return work.training_step(batch)

        def loss(self, outputs, batch):
            return outputs

        def eval_forward(self, batch, outputs=None):
            work.evaluation_step(batch)
            return batch["x"]

        def get_metrics(self, is_train=False):
            from torchmetrics import SumMetric

            return {} if is_train else {"batches": SumMetric()}  # without one, it does not evaluate

        def update_metric(self, batch, outputs, metric):
            metric.update(1.0)

    class Ends(composer.Callback):
        def epoch_end(self, state, logger):
            work.end_epoch("training")

        def eval_end(self, state, logger):
            work.end_epoch("evaluation")

    callbacks = [Ends()]
    if has_callback:
        from devicesafe.composer import DeviceSafe

        callbacks.append(DeviceSafe())
    scheduler, (training, evaluation) = work.scheduler(), loaders(program, True)
    composer.Trainer(
        model=Model(),
        train_dataloader=training,
        eval_dataloader=evaluation,
        max_duration=f"{EPOCHS}ep",
        optimizers=scheduler.optimizer,
        schedulers=scheduler,
        step_schedulers_every_batch=True,
        callbacks=callbacks,
        device="cpu",
        seed=program.seed,
        run_name="program",
        progress_bar=False,
    ).fit()
    return work


def transformers(program, has_callback):
    import transformers

    is_mixed = program.precision == "bf16-mixed"
    work = Work(program, casts=not is_mixed)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.work = work

        def forward(self, x, y, z, ids):
            batch = {"x": x, "y": y, "z": z, "ids": ids}
            if self.training:
                return {"loss": work.training_step(batch)}
            work.evaluation_step(batch)
            return {"loss": x.sum(), "logits": x}

    class Ends(transformers.TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            work.end_epoch("training")

        def on_evaluate(self, *args, **kwargs):
            work.end_epoch("evaluation")

    callbacks = [Ends()]
    if has_callback:
        from devicesafe.transformers import DeviceSafe

        callbacks.append(DeviceSafe())
    when = "eval_strategy" if hasattr(transformers.TrainingArguments, "eval_strategy") else "evaluation_strategy"
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        bf16=is_mixed,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        report_to="none",
        disable_tqdm=True,
        save_strategy="no",
        **{when: "epoch"},
    )
    scheduler, (training, evaluation) = work.scheduler(), items(program)
    transformers.Trainer(
        Model(),
        arguments,
        COLLATES[program.collate],
        training,
        evaluation,
        callbacks=callbacks,
        optimizers=(scheduler.optimizer, scheduler),
    ).train()
    return work


def script(program, has_callback):
    work = Work(program, casts=True)
    scheduler, (training, evaluation) = work.scheduler(), loaders(program, True)
    for _ in range(EPOCHS):
        work.train()
        for batch in training:
            scheduler.optimizer.zero_grad()
            work.training_step(batch).backward()
            scheduler.optimizer.step()
            scheduler.step()
        work.end_epoch("training")
        work.eval()
        with torch.no_grad():
            for batch in evaluation:
                work.evaluation_step(batch)
        work.end_epoch("evaluation")
    return work
